//! A plot of figures with error bars, in named rows.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::marks::{self, FONT, Style, WIDTH};
use super::plot::{Scale, label};
use crate::analysis::Estimate;

const LANE: i32 = 12;
const ROW_PADDING: i32 = 12;
const AXIS: u32 = 46;
/// About what a letter of a row's name takes.
const LETTER: usize = 7;
const LONGEST_NAME: usize = 40;

pub struct Mark {
    pub row: usize,
    /// Marks in one row lie one under another.
    pub lane: usize,
    pub style: Style,
    pub estimate: Estimate,
}

impl Mark {
    fn ends(&self) -> [f64; 2] {
        let Estimate { value, margin } = self.estimate;
        let margin = margin.filter(|margin| margin.is_finite()).unwrap_or(0.0);
        [value - margin, value + margin]
    }
}

/// `None` if there is nothing to draw.
pub fn draw(
    rows: &[String],
    axis: &str,
    marks: &[Mark],
    legend: &[(String, Style)],
) -> Result<Option<String>> {
    let marks: Vec<&Mark> = marks
        .iter()
        .filter(|mark| mark.estimate.value.is_finite())
        .collect();
    let Some(last_lane) = marks.iter().map(|mark| mark.lane).max() else {
        return Ok(None);
    };
    let row_height = ROW_PADDING + LANE * (last_lane as i32 + 1);
    let names: Vec<String> = rows.iter().map(|name| shortened(name)).collect();
    let name_width = LETTER
        * names
            .iter()
            .map(|name| name.chars().count())
            .max()
            .unwrap_or(0)
        + 20;
    let ends = marks.iter().flat_map(|mark| mark.ends());
    let (low, high) = ends.fold((0.0f64, 1.0f64), |(low, high), end| {
        (low.min(end), high.max(end))
    });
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
            .x_label_formatter(&|value| label(*value, Scale::Linear))
            .label_style(FONT)
            .axis_desc_style(FONT)
            .draw()?;
        let font = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
        for (row, name) in (0..).zip(&names) {
            let top = row * row_height;
            area.draw(&PathElement::new(
                [(0, top), (WIDTH as i32, top)],
                BLACK.mix(0.15),
            ))?;
            area.draw_text(name, &font, (2, top + row_height / 2))?;
        }
        let x_of = |value| chart.backend_coord(&(value, 0.0)).0;
        for mark in &marks {
            let y =
                mark.row as i32 * row_height + (ROW_PADDING + LANE) / 2 + mark.lane as i32 * LANE;
            let [left, right] = mark.ends().map(x_of);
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
            mark.style.draw_mark(area, (x_of(mark.estimate.value), y))?;
        }
        Ok(())
    });
    svg.map(Some)
}

/// Names that are too long differ mostly at their ends.
fn shortened(name: &str) -> String {
    let letters: Vec<char> = name.replace(char::is_control, " ").chars().collect();
    match letters.len().checked_sub(LONGEST_NAME) {
        Some(excess @ 1..) => format!("...{}", String::from_iter(&letters[excess + 3..])),
        _ => String::from_iter(letters),
    }
}
