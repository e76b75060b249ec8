//! How the arms look in every plot. Each has a shape as well as a colour, so that none depends on colour.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

pub const WIDTH: u32 = 560;
pub const FONT: (&str, u32) = ("sans-serif", 17);
const LEGEND_ROW: u32 = 20;

/// Okabe and Ito's palette without its yellow, which is faint on white.
const COLOURS: [u32; 7] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000,
];
/// Corners in pixels. There is one more of these than of colours, so the pairs repeat only after 56.
const SHAPES: [&[(i32, i32)]; 8] = [
    &[
        (-2, -5),
        (2, -5),
        (5, -2),
        (5, 2),
        (2, 5),
        (-2, 5),
        (-5, 2),
        (-5, -2),
    ],
    &[(0, -6), (6, 5), (-6, 5)],
    &[(-4, -4), (4, -4), (4, 4), (-4, 4)],
    &[(0, 6), (6, -5), (-6, -5)],
    &[(0, -7), (4, 0), (0, 7), (-4, 0)],
    &[(-6, -5), (6, 5), (6, -5), (-6, 5)],
    &[(-6, 0), (5, -6), (5, 6)],
    &[(6, 0), (-5, -6), (-5, 6)],
];

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Clone, Copy, Default)]
pub struct Style {
    /// An arm has the same in every plot of its case.
    pub index: usize,
    /// Its marks are hollow, and its line is dashed.
    pub is_ruled_out: bool,
}

impl Style {
    pub fn new(index: usize, is_ruled_out: bool) -> Self {
        Self {
            index,
            is_ruled_out,
        }
    }

    pub fn colour(self) -> RGBColor {
        let [_, red, green, blue] = COLOURS[self.index % COLOURS.len()].to_be_bytes();
        RGBColor(red, green, blue)
    }

    /// The position is in pixels from the area's corner.
    pub fn draw_mark(self, area: &Area, (x, y): (i32, i32)) -> Result<()> {
        let shape = SHAPES[self.index % SHAPES.len()].iter();
        let mut corners: Vec<_> = shape.map(|(right, down)| (x + right, y + down)).collect();
        if !self.is_ruled_out {
            return Ok(area.draw(&Polygon::new(corners, self.colour()))?);
        }
        area.draw(&Polygon::new(corners.clone(), WHITE))?;
        corners.push(corners[0]);
        Ok(area.draw(&PathElement::new(corners, self.colour()))?)
    }
}

/// Draws a plot with the legend below it, where it covers no data.
pub fn with_legend(
    plot_height: u32,
    legend: &[(String, Style)],
    plot: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    let are_short = legend.iter().all(|(name, _)| name.len() < 32);
    let columns = if are_short { 2 } else { 1 };
    let height = plot_height + LEGEND_ROW * legend.len().div_ceil(columns) as u32 + 6;
    let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    root.fill(&WHITE)?;
    let (above, below) = root.split_vertically(plot_height);
    plot(&above)?;
    for (index, (name, style)) in legend.iter().enumerate() {
        let x = 20 + (index % columns) as i32 * 270;
        let y = 4 + (index / columns) as i32 * LEGEND_ROW as i32;
        style.draw_mark(&below, (x + 8, y + 7))?;
        let name = name.replace(char::is_control, " ");
        below.draw(&Text::new(name, (x + 22, y), FONT))?;
    }
    root.present()?;
    drop((root, above, below));
    Ok(svg)
}
