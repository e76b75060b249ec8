//! A report before it has a format. Every string in it is plain text.

use std::fmt::Display;

use super::numbers::MISSING;
use hookbench_base::shell::Command;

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
    pub need: Need,
}

/// Where a table is too wide for text, the columns that are needed least go first.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    Least,
    Less,
    Always,
}

impl Column {
    fn new(group: Option<&str>, name: impl Display) -> Self {
        Self {
            group: group.map(String::from),
            name: name.to_string(),
            need: Need::Always,
        }
    }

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
        Self {
            title: title.into(),
            columns: vec![Column::new(None, first_column)],
            rows: Vec::new(),
        }
    }

    pub fn columns(mut self, names: impl IntoIterator<Item: Display>) -> Self {
        self.columns
            .extend(names.into_iter().map(|name| Column::new(None, name)));
        self
    }

    pub fn grouped_columns(mut self, group: &str, names: impl IntoIterator<Item: Display>) -> Self {
        self.columns
            .extend(names.into_iter().map(|name| Column::new(Some(group), name)));
        self
    }

    /// Says how much the last column is needed.
    pub fn needed(mut self, need: Need) -> Self {
        if let Some(last) = self.columns.last_mut() {
            last.need = need;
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

    /// Without the rows and columns that hold nothing. `None` if nothing is left.
    pub fn into_block(mut self) -> Option<Block> {
        let is_blank = |cell: &String| cell.is_empty() || cell == MISSING;
        self.rows.retain(|row| !row.cells[1..].iter().all(is_blank));
        self.remove_columns(|table, column| {
            table.rows.iter().all(|row| is_blank(&row.cells[column]))
        });
        (!self.rows.is_empty()).then_some(Block::Table(self))
    }

    /// The first, which names the rows, always stays.
    pub fn remove_columns(&mut self, is_to_go: impl Fn(&Self, usize) -> bool) {
        for column in (1..self.columns.len()).rev() {
            if is_to_go(self, column) {
                self.columns.remove(column);
                for row in &mut self.rows {
                    row.cells.remove(column);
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
    Command(Command),
    /// The end of a mail: how its figures were made.
    Colophon {
        set_up: String,
        commands: Vec<Command>,
    },
    /// Only HTML shows these. The SVG has its text escaped already.
    Chart {
        title: String,
        svg: String,
        is_wide: bool,
    },
}

impl Block {
    pub fn advice(sentences: &[String]) -> Option<Self> {
        (!sentences.is_empty()).then(|| Self::Advice(sentences.join(" ")))
    }
}

#[derive(Debug, Clone)]
pub struct Document {
    pub title: String,
    /// Those ahead of the first heading are the lead: the finding and what bears it out.
    pub blocks: Vec<Block>,
    /// The same report cut down for a mail, which a page offers to copy.
    pub mail: Option<Box<Document>>,
    /// The heading of a section that a page shows unfolded, and links to from its top.
    pub featured: Option<String>,
}

impl Document {
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            blocks: Vec::new(),
            mail: None,
            featured: None,
        }
    }

    pub fn push(&mut self, block: Block) {
        self.blocks.push(block);
    }

    pub fn extend(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.blocks.extend(blocks);
    }

    /// A section that is [`Self::featured`].
    pub fn feature(&mut self, heading: &str, blocks: Vec<Block>) {
        self.featured = Some(heading.into());
        self.section(heading, blocks);
    }

    /// Adds nothing if there are no blocks.
    pub fn section(&mut self, heading: impl Into<String>, blocks: Vec<Block>) {
        if !blocks.is_empty() {
            self.push(Block::Heading(heading.into()));
            self.extend(blocks);
        }
    }
}
