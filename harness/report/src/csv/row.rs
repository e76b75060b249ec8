//! One figure, as the CSV and the JSON have it.

use serde::Serialize;

use hookbench_analysis::Findings;
use hookbench_analysis::stats::Estimate;
use hookbench_record::model::{ArmName, FigureUnit, Key};

#[derive(Serialize)]
pub struct CsvRow {
    pub arm: String,
    /// Empty, unless the figure is `arm` minus this one, or over it.
    pub versus: String,
    pub side: String,
    pub params: String,
    pub metric: String,
    pub stat: String,
    pub value: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
    pub unit: String,
}

/// The columns that say what a row is about.
#[derive(Clone, Copy)]
pub struct RowKey<'a> {
    pub findings: &'a Findings,
    params: &'a str,
    /// The arm, and the one that is subtracted from it.
    arms: [Option<&'a ArmName>; 2],
}

impl<'a> RowKey<'a> {
    pub fn new(params: &'a str, findings: &'a Findings) -> Self {
        let arms = [None; 2];
        Self {
            findings,
            params,
            arms,
        }
    }

    pub fn of(self, arm: &'a ArmName, versus: Option<&'a ArmName>) -> Self {
        let arms = [Some(arm), versus];
        Self { arms, ..self }
    }

    pub fn row(self, key: Key, Estimate { value, margin }: Estimate) -> CsvRow {
        let unit = key.unit(self.findings.unit());
        let rounded = |value| rounded(value, if unit == FigureUnit::Ratio { 5 } else { 3 });
        CsvRow {
            arm: self.arms[0].map(ArmName::to_string).unwrap_or_default(),
            versus: self.arms[1].map(ArmName::to_string).unwrap_or_default(),
            side: key.side.to_string(),
            params: self.params.into(),
            metric: key.metric.to_string(),
            stat: key.stat.to_string(),
            value: rounded(value),
            low: margin.map(|margin| rounded(value - margin)),
            high: margin.map(|margin| rounded(value + margin)),
            unit: unit.to_string(),
        }
    }
}

/// Adding zero turns -0 into 0.
fn rounded(value: f64, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (value * scale).round() / scale + 0.0
}
