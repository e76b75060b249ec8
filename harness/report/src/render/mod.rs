//! Lays a document out. Each renderer makes users' text safe for its own medium.

mod html;
pub(super) mod intervals;
mod markdown;
pub(super) mod marks;
pub(super) mod plot;
mod text;

use super::document::Document;
use super::format::Format;

/// CSV and JSON aren't made from documents, so they get text here.
pub fn document(document: &Document, format: Format) -> String {
    match format {
        Format::Markdown => markdown::render(document),
        Format::Html => html::render(document),
        Format::Text | Format::Mail | Format::Csv | Format::Json => text::render(document),
    }
}
