//! A report before it has a format. Every string in it is plain text.

#[derive(Debug, Clone, Default)]
pub struct Table {
    pub title: String,
    /// Each column's group, which may be empty, and its name. The first column names the rows.
    pub columns: Vec<(String, String)>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: impl Into<String>, first_column: &str) -> Self {
        Self {
            title: title.into(),
            columns: vec![(String::new(), first_column.into())],
            rows: Vec::new(),
        }
    }

    pub fn columns(mut self, group: &str, names: &[&str]) -> Self {
        self.columns.extend(names.iter().map(|name| (group.into(), name.to_string())));
        self
    }

    pub fn row(&mut self, name: impl Into<String>, cells: impl IntoIterator<Item = String>) {
        self.rows.push([name.into()].into_iter().chain(cells).collect());
    }

    /// Without the ungrouped columns that hold nothing. `None` if it has no rows.
    pub fn into_block(mut self) -> Option<Block> {
        for column in (1..self.columns.len()).rev() {
            if self.columns[column].0.is_empty()
                && self.rows.iter().all(|row| ["", "-"].contains(&&*row[column]))
            {
                self.columns.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        (!self.rows.is_empty()).then_some(Block::Table(self))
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
    Command(String),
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
    pub blocks: Vec<Block>,
}

impl Document {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), blocks: Vec::new() }
    }

    pub fn push(&mut self, block: Block) {
        self.blocks.push(block);
    }

    pub fn extend(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.blocks.extend(blocks);
    }

    pub fn warnings(&self) -> Vec<String> {
        self.blocks
            .iter()
            .filter_map(
                |block| if let Block::Warning(text) = block { Some(text.clone()) } else { None },
            )
            .collect()
    }
}
