//! Line and bar charts as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use crate::report::numbers::number;

const WIDTH: u32 = 560;
const PLOT_HEIGHT: u32 = 290;
const LEGEND_ROW: u32 = 20;
const FONT: (&str, u32) = ("sans-serif", 17);
/// Okabe and Ito's palette, which people with colour blindness can tell apart, and two more.
const COLOURS: [u32; 10] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000, 0x999999, 0x7b3294,
    0x8c510a,
];

pub struct Series {
    pub name: String,
    /// An index into the palette, so that an arm has one colour in every chart.
    pub colour: usize,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Linear,
    Log,
    /// Values are 1 / (1 - p), and are labelled as percentiles.
    Tail,
}

pub struct Axis {
    title: String,
    scale: Scale,
}

impl Axis {
    pub fn new(title: &str, scale: Scale) -> Self {
        Self {
            title: title.into(),
            scale,
        }
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn colour(series: &Series) -> RGBColor {
    let [_, red, green, blue] = COLOURS[series.colour % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

/// Draws a plot with the legend below it, where it covers no data.
fn with_legend(series: &[Series], plot: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    let columns = if series.iter().all(|series| series.name.len() < 32) {
        2
    } else {
        1
    };
    let height = PLOT_HEIGHT + LEGEND_ROW * series.len().div_ceil(columns) as u32 + 6;
    let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    root.fill(&WHITE)?;
    let (above, below) = root.split_vertically(PLOT_HEIGHT);
    plot(&above)?;
    for (index, series) in series.iter().enumerate() {
        let x = 20 + (index % columns) as i32 * 270;
        let y = 4 + (index / columns) as i32 * LEGEND_ROW as i32;
        below.draw(&Rectangle::new(
            [(x, y + 3), (x + 16, y + 11)],
            colour(series).filled(),
        ))?;
        below.draw(&Text::new(
            series.name.replace(char::is_control, " "),
            (x + 22, y),
            FONT,
        ))?;
    }
    root.present()?;
    drop((root, above, below));
    Ok(svg)
}

fn range(values: impl Iterator<Item = f64>, scale: Scale) -> Range<f64> {
    let (low, high) = values.fold((f64::MAX, 1.0f64), |(low, high), value| {
        (low.min(value), high.max(value))
    });
    match scale {
        Scale::Linear => 0.0..high * 1.04,
        Scale::Log => low.min(high) / 1.3..high * 1.3,
        Scale::Tail => 1.8..high.max(10.0) * 1.1,
    }
}

fn label(value: f64, scale: Scale) -> String {
    match scale {
        Scale::Tail => format!("p{}", (1e5 - 1e5 / value).round() / 1e3),
        _ if value >= 1e6 => format!("{}M", (value / 1e4).round() / 100.0),
        _ if value >= 1e4 => format!("{}k", (value / 100.0).round() / 10.0),
        _ => number(value),
    }
}

/// `None` if there is nothing to draw.
pub fn lines(x: Axis, y: Axis, mut series: Vec<Series>) -> Result<Option<String>> {
    let is_drawable =
        |value: f64, scale| value.is_finite() && (value > 0.0 || scale == Scale::Linear);
    for series in &mut series {
        series
            .points
            .retain(|&(a, b)| is_drawable(a, x.scale) && is_drawable(b, y.scale));
    }
    series.retain(|series| !series.points.is_empty());
    if series.is_empty() {
        return Ok(None);
    }
    let points = || series.iter().flat_map(|series| &series.points);
    let xs = range(points().map(|point| point.0), x.scale);
    let ys = range(points().map(|point| point.1), y.scale);
    let plot = |area: &Area| match (x.scale, y.scale) {
        (Scale::Linear, _) => draw_lines(area, xs, ys, [&x, &y], &series),
        (_, Scale::Linear) => draw_lines(area, xs.log_scale(), ys, [&x, &y], &series),
        _ => draw_lines(area, xs.log_scale(), ys.log_scale(), [&x, &y], &series),
    };
    with_legend(&series, plot).map(Some)
}

fn draw_lines<X, Y>(area: &Area, xs: X, ys: Y, [x, y]: [&Axis; 2], all: &[Series]) -> Result<()>
where
    X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .margin_right(24)
        .x_label_area_size(42)
        .y_label_area_size(66)
        .build_cartesian_2d(xs, ys)?;
    let x_label = |value: &f64| label(*value, x.scale);
    let y_label = |value: &f64| label(*value, y.scale);
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(&x.title)
        .y_desc(&y.title)
        .label_style(FONT)
        .axis_desc_style(FONT)
        .light_line_style(BLACK.mix(0.04));
    mesh.x_labels(7)
        .y_labels(7)
        .max_light_lines(1)
        .x_label_formatter(&x_label)
        .y_label_formatter(&y_label)
        .draw()?;
    for series in all {
        let dots = if series.points.len() < 16 { 3 } else { 0 };
        chart.draw_series(
            LineSeries::new(series.points.clone(), colour(series).stroke_width(2)).point_size(dots),
        )?;
    }
    Ok(())
}

/// Percentages in groups. A point's x is the index of its group.
pub fn bars(groups: &[&str], y_title: &str, all: &[Series]) -> Result<String> {
    with_legend(all, |area| {
        let xs = -0.5..groups.len() as f64 - 0.5;
        let mut chart = ChartBuilder::on(area)
            .margin(10)
            .x_label_area_size(30)
            .y_label_area_size(66)
            .build_cartesian_2d(xs, 0.0..104.0)?;
        // Only a tick that falls on a group gets a label.
        let group = |x: &f64| match groups.get(x.round() as usize) {
            Some(name) if (x - x.round()).abs() < 0.01 => name.to_string(),
            _ => String::new(),
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .max_light_lines(0)
            .y_desc(y_title)
            .label_style(FONT)
            .axis_desc_style(FONT);
        mesh.x_labels(groups.len())
            .y_labels(6)
            .x_label_formatter(&group)
            .y_label_formatter(&|y| number(*y))
            .draw()?;
        let width = 0.8 / all.len() as f64;
        for (index, series) in all.iter().enumerate() {
            let left = |x: f64| x - 0.4 + width * index as f64;
            chart.draw_series(series.points.iter().map(|&(x, y)| {
                Rectangle::new(
                    [(left(x), 0.0), (left(x) + width * 0.9, y)],
                    colour(series).filled(),
                )
            }))?;
        }
        Ok(())
    })
}
