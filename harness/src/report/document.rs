//! A report before it has a format. Every string in it is plain text.

use std::fmt::Display;

use super::numbers::MISSING;
use crate::shell::Command;

#[derive(Debug, Clone)]
pub struct Table {
    pub title: String,
    /// The first names the rows.
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone)]
pub struct Column {
    /// The heading that it shares with its neighbours.
    pub group: Option<String>,
    pub name: String,
}

impl Column {
    /// The name of a column that holds the margins of the one before it.
    const MARGIN: &str = "+/-";

    /// Whether a table may be cut between `previous` and this one.
    pub fn can_part_from(&self, previous: &Self) -> bool {
        let shares_group = self.group.is_some() && self.group == previous.group;
        !shares_group && self.name != Self::MARGIN
    }
}

#[derive(Debug, Clone)]
pub struct Row {
    /// One for each column.
    pub cells: Vec<String>,
    /// Whether it holds the margins of the row above.
    pub is_margins: bool,
}

impl Table {
    pub fn new(title: impl Into<String>, first_column: &str) -> Self {
        let first = Column {
            group: None,
            name: first_column.into(),
        };
        Self {
            title: title.into(),
            columns: vec![first],
            rows: Vec::new(),
        }
    }

    pub fn columns(mut self, names: impl IntoIterator<Item: Display>) -> Self {
        for name in names {
            self.columns.push(Column {
                group: None,
                name: name.to_string(),
            });
        }
        self
    }

    pub fn grouped_columns(mut self, group: &str, names: impl IntoIterator<Item: Display>) -> Self {
        for name in names {
            self.columns.push(Column {
                group: Some(group.into()),
                name: name.to_string(),
            });
        }
        self
    }

    pub fn row(&mut self, name: impl Display, cells: impl IntoIterator<Item = String>) {
        let cells = [name.to_string()].into_iter().chain(cells).collect();
        self.rows.push(Row {
            cells,
            is_margins: false,
        });
    }

    pub fn margin_row(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells = ["  +/- (95%)".to_string()]
            .into_iter()
            .chain(cells)
            .collect();
        self.rows.push(Row {
            cells,
            is_margins: true,
        });
    }

    /// Without the ungrouped columns that hold nothing. `None` if it has no rows.
    pub fn into_block(mut self) -> Option<Block> {
        if self.rows.is_empty() {
            return None;
        }
        for column in (1..self.columns.len()).rev() {
            let mut cells = self.rows.iter().map(|row| &row.cells[column]);
            let holds_nothing = cells.all(|cell| cell.is_empty() || cell == MISSING);
            if holds_nothing && self.columns[column].group.is_none() {
                self.columns.remove(column);
                for row in &mut self.rows {
                    row.cells.remove(column);
                }
            }
        }
        Some(Block::Table(self))
    }
}

#[derive(Debug, Clone)]
pub enum Block {
    Heading(String),
    Table(Table),
    /// The recommendation.
    Advice(String),
    Warning(String),
    Paragraph(String),
    Facts(Vec<(String, String)>),
    /// Lines whose spacing matters.
    Listing(Vec<String>),
    Command(Command),
    /// The end of a mail: how its figures were made.
    Colophon {
        set_up: String,
        command: Command,
    },
    /// Only HTML shows these. The SVG has its text escaped already.
    Chart {
        title: String,
        svg: String,
        is_wide: bool,
    },
}

#[derive(Debug, Clone)]
pub struct Document {
    pub title: String,
    /// Those ahead of the first heading are the lead: the finding and what bears it out.
    pub blocks: Vec<Block>,
    /// The same report cut down for a mail, which a page offers to copy.
    pub mail: Option<Box<Document>>,
}

impl Document {
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            blocks: Vec::new(),
            mail: None,
        }
    }

    pub fn push(&mut self, block: Block) {
        self.blocks.push(block);
    }

    pub fn extend(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.blocks.extend(blocks);
    }

    /// Moves the warnings to the end of the lead, and drops their repeats.
    pub fn gather_warnings(&mut self) {
        let mut warnings = self.warnings();
        let mut seen = std::collections::HashSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        self.blocks
            .retain(|block| !matches!(block, Block::Warning(_)));
        let is_lead = |block: &&Block| !matches!(block, Block::Heading(_));
        let end = self.blocks.iter().take_while(is_lead).count();
        self.blocks
            .splice(end..end, warnings.into_iter().map(Block::Warning));
    }

    pub fn warnings(&self) -> Vec<String> {
        let warning = |block: &Block| match block {
            Block::Warning(text) => Some(text.clone()),
            _ => None,
        };
        self.blocks.iter().filter_map(warning).collect()
    }
}
