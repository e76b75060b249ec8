//! Line charts as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::marks::{Area, FONT, Style, with_legend};
use crate::numbers::number;

const PLOT_HEIGHT: u32 = 290;
const MARKS_ON_A_LINE: usize = 5;

pub struct Curve {
    pub name: String,
    pub style: Style,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AxisScale {
    Linear,
    Log,
    /// Values are 1 / (1 - p), and are labelled as percentiles.
    Tail,
}

/// An axis's title and scale.
type Axis<'a> = (&'a str, AxisScale);

fn range(values: impl Iterator<Item = f64>, scale: AxisScale) -> Range<f64> {
    let (low, high) = values.fold((f64::MAX, 1.0f64), |(low, high), value| {
        (low.min(value), high.max(value))
    });
    match scale {
        AxisScale::Linear => 0.0..high * 1.04,
        AxisScale::Log => low.min(high) / 1.3..high * 1.3,
        AxisScale::Tail => 1.8..high.max(10.0) * 1.1,
    }
}

/// At 1, 2 and 5 times each power of ten, or at the powers alone if those would be too many.
fn log_ticks(range: &Range<f64>) -> Vec<f64> {
    const MAX_DECADES_WITH_STEPS: f64 = 3.0;
    let is_wide = (range.end / range.start).log10() > MAX_DECADES_WITH_STEPS;
    let steps: &[f64] = if is_wide { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let powers = range.start.log10().floor() as i32..=range.end.log10().ceil() as i32;
    let all = powers.flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    all.filter(|tick| range.contains(tick)).collect()
}

pub(super) fn label(value: f64, scale: AxisScale) -> String {
    match scale {
        AxisScale::Tail => format!("p{}", (1e5 - 1e5 / value).round() / 1e3),
        _ if value >= 1e6 => format!("{}M", (value / 1e4).round() / 100.0),
        _ if value >= 1e4 => format!("{}k", (value / 100.0).round() / 10.0),
        _ => number(value),
    }
}

/// `None` if there is nothing to draw.
pub fn lines(x: Axis, y: Axis, mut curves: Vec<Curve>) -> Result<Option<String>> {
    let fits = |value: f64, (_, scale): Axis| {
        value.is_finite() && (value > 0.0 || scale == AxisScale::Linear)
    };
    curves.retain_mut(|curve| {
        curve.points.retain(|&(a, b)| fits(a, x) && fits(b, y));
        !curve.points.is_empty()
    });
    if curves.is_empty() {
        return Ok(None);
    }
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let xs = range(points().map(|point| point.0), x.1);
    let ys = range(points().map(|point| point.1), y.1);
    let plot = |area: &Area| match (x.1, y.1) {
        (AxisScale::Linear, _) => draw_lines(area, xs, ys, [x, y], &curves),
        (_, AxisScale::Linear) => {
            let ticks = log_ticks(&xs);
            draw_lines(
                area,
                xs.log_scale().with_key_points(ticks),
                ys,
                [x, y],
                &curves,
            )
        }
        _ => draw_lines(area, xs.log_scale(), ys.log_scale(), [x, y], &curves),
    };
    let legend = Vec::from_iter(curves.iter().map(|curve| (curve.name.clone(), curve.style)));
    with_legend(PLOT_HEIGHT, &legend, plot).map(Some)
}

fn draw_lines<X, Y>(area: &Area, xs: X, ys: Y, [x, y]: [Axis; 2], all: &[Curve]) -> Result<()>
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
    chart
        .configure_mesh()
        .x_desc(x.0)
        .y_desc(y.0)
        .label_style(FONT)
        .axis_desc_style(FONT)
        .light_line_style(BLACK.mix(0.04))
        .x_labels(7)
        .y_labels(7)
        .max_light_lines(1)
        .x_label_formatter(&|value| label(*value, x.1))
        .y_label_formatter(&|value| label(*value, y.1))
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
        let offset = style.index * step / all.len() % step;
        for point in series.points.iter().skip(offset).step_by(step) {
            style.draw_mark(area, chart.backend_coord(point))?;
        }
    }
    Ok(())
}
