//! rewrite

pub mod btf;
pub mod bytecode;
pub mod declared;
pub mod definition;
pub mod elf;
pub mod export;
pub mod lines;
pub mod object;
pub mod scalar;
pub mod unlinked;

pub use self::object::{Object, Selection};
pub use definition::Definition;
pub use lines::source_line;
pub use scalar::hex;
