//! Lays a document out. Each renderer makes users' text safe for its own medium.

mod html;
pub mod intervals;
mod markdown;
pub mod marks;
pub mod plot;
mod text;

use super::document::Document;
use super::format::Format;

/// CSV and JSON aren't made from documents, so they get text here.
pub fn document(document: &Document, format: Format) -> String {
    match format {
        Format::Markdown => markdown::render(document),
        Format::Html => html::render(
            document,
            &text::render(document.mail.as_deref().unwrap_or(document)),
        ),
        Format::Text | Format::Mail | Format::Csv | Format::Json => text::render(document),
    }
}
