//! Line charts as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::marks::{Area, FONT, Style, with_legend};
use crate::layout::numbers::number;

const PLOT_HEIGHT: u32 = 290;
const MARKS_ON_A_LINE: usize = 5;

pub struct Curve {
    pub name: String,
    pub style: Style,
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

pub(super) fn label(value: f64, scale: Scale) -> String {
    match scale {
        Scale::Tail => format!("p{}", (1e5 - 1e5 / value).round() / 1e3),
        _ if value >= 1e6 => format!("{}M", (value / 1e4).round() / 100.0),
        _ if value >= 1e4 => format!("{}k", (value / 100.0).round() / 10.0),
        _ => number(value),
    }
}

/// `None` if there is nothing to draw.
pub fn lines(x: Axis, y: Axis, mut series: Vec<Curve>) -> Result<Option<String>> {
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
    let legend: Vec<_> = series
        .iter()
        .map(|series| (series.name.clone(), series.style))
        .collect();
    with_legend(PLOT_HEIGHT, &legend, plot).map(Some)
}

fn draw_lines<X, Y>(area: &Area, xs: X, ys: Y, [x, y]: [&Axis; 2], all: &[Curve]) -> Result<()>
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
        let (points, style) = (series.points.clone(), series.style);
        let stroke = style.colour().stroke_width(2);
        if style.is_ruled_out {
            chart.draw_series(DashedLineSeries::new(points, 6, 5, stroke))?;
        } else {
            chart.draw_series(LineSeries::new(points, stroke))?;
        }
        // Lines that lie on one another have their marks at different places.
        let step = (series.points.len() / MARKS_ON_A_LINE).max(1);
        for point in series
            .points
            .iter()
            .skip(style.index * step / all.len() % step)
            .step_by(step)
        {
            style.draw_mark(area, chart.backend_coord(point))?;
        }
    }
    Ok(())
}
