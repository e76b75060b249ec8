//! Reads a saved result for `report` or `compare`.

use std::path::Path;

use anyhow::Result;

use super::values::named;
use hookbench_record::Record;
use hookbench_record::model::Windows;

#[derive(clap::Args)]
pub struct ReadArgs {
    /// Which windows the figures come from [default: as the run was asked]
    #[arg(long, value_parser = named::<Windows>())]
    windows: Option<Windows>,
}

impl ReadArgs {
    pub fn read(&self, path: &Path) -> Result<Record> {
        let mut record = hookbench_record::file::read(path)?;
        record.windows = self.windows.unwrap_or(record.windows);
        Ok(record)
    }
}
