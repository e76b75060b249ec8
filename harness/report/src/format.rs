//! The forms in which a report can be printed.

use hookbench_record::model::named_values;

named_values! {
    pub enum Format {
        /// Every table, in ASCII within 72 columns
        Text,
        /// The answer, one table, the warnings that matter, the set-up and the command
        Mail,
        Markdown,
        /// One tidy table of every figure
        Csv,
        /// The result file itself
        Json,
        /// One self-contained page with plots
        Html,
    }
}

impl Format {
    /// Whether someone who sees it on a terminal reads the warnings in it.
    pub fn shows_warnings(self) -> bool {
        matches!(self, Self::Text | Self::Mail | Self::Markdown)
    }
}
