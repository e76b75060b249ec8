//! A report before it has a format. Every string in it is plain text.

use std::fmt::Display;
use std::iter::once;

use super::numbers::MISSING;
use hookbench_base::shell::ShellCommand;

/// The name of a column that holds the margins of the one before it.
pub(super) const MARGIN: &str = "+/-";
/// The name of a row that holds the margins of the one above it.
pub(super) const MARGIN_ROW: &str = "  +/- (95%)";

#[derive(Debug, Clone)]
pub struct Table {
    pub(super) title: String,
    /// The first names the rows.
    pub(super) columns: Vec<Column>,
    /// Each has a cell for each column.
    pub(super) rows: Vec<Vec<String>>,
}

#[derive(Debug, Clone)]
pub(super) struct Column {
    /// The heading that it shares with its neighbours, or nothing.
    pub group: String,
    pub name: String,
    pub priority: Priority,
}

/// Where a table is too wide for text, columns are dropped in this order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Priority {
    Low,
    Medium,
    Required,
}

impl Table {
    pub(super) fn new(title: impl Into<String>, first_column: &str) -> Self {
        let title = title.into();
        let columns = Vec::new();
        let rows = Vec::new();
        Self {
            title,
            columns,
            rows,
        }
        .columns([first_column])
    }

    pub(super) fn columns(self, names: impl IntoIterator<Item: Display>) -> Self {
        self.group("", names)
    }

    pub(super) fn group(
        mut self,
        group: impl Display,
        names: impl IntoIterator<Item: Display>,
    ) -> Self {
        self.columns.extend(names.into_iter().map(|name| Column {
            group: group.to_string(),
            name: name.to_string(),
            priority: Priority::Required,
        }));
        self
    }

    /// For each name, a column of figures and one of their margins.
    pub(super) fn with_margins(
        self,
        group: impl Display,
        names: impl IntoIterator<Item: Display>,
    ) -> Self {
        let pairs = names.into_iter().map(|of| [of.to_string(), MARGIN.into()]);
        self.group(group, pairs.flatten())
    }

    /// Sets that of the last column.
    pub(super) fn priority(mut self, priority: Priority) -> Self {
        if let Some(last) = self.columns.last_mut() {
            last.priority = priority;
        }
        self
    }

    pub(super) fn row(&mut self, name: impl Display, cells: impl IntoIterator<Item = String>) {
        self.rows
            .push(once(name.to_string()).chain(cells).collect());
    }

    /// A row of figures, and a row of their margins.
    pub(super) fn row_with_margins(
        &mut self,
        name: impl Display,
        cells: impl Iterator<Item = [String; 2]>,
    ) {
        let (figures, margins): (Vec<_>, Vec<_>) = cells.map(<(_, _)>::from).unzip();
        self.row(name, figures);
        self.row(MARGIN_ROW, margins);
    }

    /// Without the rows and columns that hold nothing. `None` if nothing is left.
    pub(super) fn into_block(mut self) -> Option<Block> {
        let is_blank = |cell: &String| cell.is_empty() || cell == MISSING;
        self.rows.retain(|row| !row[1..].iter().all(is_blank));
        self.remove_columns(|table, at| table.rows.iter().all(|row| is_blank(&row[at])));
        (!self.rows.is_empty()).then_some(Block::Table(self))
    }

    /// The first, which names the rows, always stays.
    pub(super) fn remove_columns(&mut self, is_unwanted: impl Fn(&Self, usize) -> bool) {
        for column in (1..self.columns.len()).rev() {
            if is_unwanted(self, column) {
                self.columns.remove(column);
                for row in &mut self.rows {
                    row.remove(column);
                }
            }
        }
    }
}

#[derive(Debug, Clone)]
pub enum Block {
    Heading(String),
    Table(Table),
    /// The answer to the question.
    Advice(String),
    Warning(String),
    Paragraph(String),
    Facts(Vec<(String, String)>),
    /// Lines whose spacing matters.
    Listing(Vec<String>),
    Command(ShellCommand),
    /// The end of a mail: the set-up, and the commands that made its figures.
    Footer(String, Vec<ShellCommand>),
    /// Only HTML shows these. The SVG has its text escaped already.
    Chart {
        title: String,
        svg: String,
        is_wide: bool,
    },
}

impl Block {
    pub(super) fn advice(sentences: &[String]) -> Option<Self> {
        (!sentences.is_empty()).then(|| Self::Advice(sentences.join(" ")))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Document {
    pub title: String,
    /// Those ahead of the first heading are the lead: the answer and what supports it.
    pub blocks: Vec<Block>,
    /// The same report cut down for a mail, which a page offers to copy.
    pub(super) mail: Option<Box<Document>>,
    /// The heading of a section that a page shows unfolded, and links to from its top.
    pub(super) featured: Option<&'static str>,
}

impl Document {
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            ..Self::default()
        }
    }

    pub fn push(&mut self, block: Block) {
        self.blocks.push(block);
    }

    pub fn extend(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.blocks.extend(blocks);
    }

    /// Adds nothing if there are no blocks.
    pub fn section(&mut self, heading: impl Into<String>, blocks: Vec<Block>) {
        if !blocks.is_empty() {
            self.push(Block::Heading(heading.into()));
            self.extend(blocks);
        }
    }
}
