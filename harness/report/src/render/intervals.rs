//! A plot of figures with error bars, in named rows.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::marks::{self, FONT, Style, WIDTH};
use super::plot::{AxisScale, label};
use hookbench_analysis::stats::Estimate;

const LANE: i32 = 12;
const ROW_PADDING: i32 = 12;
const AXIS: u32 = 46;
/// About what a letter of a row's name takes.
const LETTER: usize = 7;
const MAX_NAME: usize = 40;

pub struct IntervalMark {
    /// Its row, and its lane there. The lanes of a row lie one under another.
    position: [i32; 2],
    pub style: Style,
    /// The lower end of its interval, its value, and the upper end.
    values: [f64; 3],
}

impl IntervalMark {
    pub fn new(position: [usize; 2], style: Style, Estimate { value, margin }: Estimate) -> Self {
        let margin = margin.filter(|margin| margin.is_finite()).unwrap_or(0.0);
        Self {
            position: position.map(|index| index as i32),
            style,
            values: [value - margin, value, value + margin],
        }
    }
}

/// `None` if there is nothing to draw.
pub fn draw(
    rows: &[String],
    axis: &str,
    mut marks: Vec<IntervalMark>,
    legend: &[(String, Style)],
) -> Result<Option<String>> {
    marks.retain(|mark| mark.values[1].is_finite());
    let Some(last_lane) = marks.iter().map(|mark| mark.position[1]).max() else {
        return Ok(None);
    };
    let row_height = ROW_PADDING + LANE * (last_lane + 1);
    let names: Vec<String> = rows.iter().map(|name| shortened(name)).collect();
    let longest = names.iter().map(|name| name.chars().count()).max();
    let name_width = LETTER * longest.unwrap_or(0) + 20;
    let values = || marks.iter().flat_map(|mark| mark.values);
    let (low, high) = (values().fold(0.0, f64::min), values().fold(1.0, f64::max));
    let room = (high - low) * 0.03;
    let height = row_height as u32 * rows.len() as u32 + AXIS;

    let svg = marks::with_legend(height, legend, |area| {
        let mut chart = ChartBuilder::on(area)
            .margin_left(name_width as u32)
            .margin_right(20)
            .x_label_area_size(AXIS)
            .build_cartesian_2d(low - room..high + room, 0.0..1.0)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .x_labels(5)
            .x_desc(axis)
            .x_label_formatter(&|value| label(*value, AxisScale::Linear))
            .label_style(FONT)
            .axis_desc_style(FONT)
            .draw()?;
        let font = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
        for (row, name) in (0..).zip(&names) {
            let top = row * row_height;
            let rule = [(0, top), (WIDTH as i32, top)];
            area.draw(&PathElement::new(rule, BLACK.mix(0.15)))?;
            area.draw_text(name, &font, (2, top + row_height / 2))?;
        }
        let x_of = |value| chart.backend_coord(&(value, 0.0)).0;
        for mark in &marks {
            let [row, lane] = mark.position;
            let y = row * row_height + (ROW_PADDING + LANE) / 2 + lane * LANE;
            let [left, middle, right] = mark.values.map(x_of);
            let bar = [
                (left, y - 3),
                (left, y + 3),
                (left, y),
                (right, y),
                (right, y - 3),
                (right, y + 3),
            ];
            if left != right {
                area.draw(&PathElement::new(bar, mark.style.colour()))?;
            }
            mark.style.draw_mark(area, (middle, y))?;
        }
        Ok(())
    });
    svg.map(Some)
}

/// Names that are too long differ mostly at their ends.
fn shortened(name: &str) -> String {
    let letters: Vec<char> = name.replace(char::is_control, " ").chars().collect();
    match letters.len().checked_sub(MAX_NAME) {
        Some(excess @ 1..) => format!("...{}", String::from_iter(&letters[excess + 3..])),
        _ => String::from_iter(letters),
    }
}
