//! Which program a case measures, and whose it is.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::named_values;

named_values! {
    pub enum BuiltIn {
        Pass,
        Drop,
        Parse,
        Payload,
        Tx,
        Redirect,
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ProgramName {
    BuiltIn(BuiltIn),
    Users {
        /// Without its folder.
        file: String,
        function: String,
    },
}

impl fmt::Display for ProgramName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BuiltIn(name) => name.fmt(out),
            Self::Users { file, function } => write!(out, "{file}:{function}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_built_in_program_has_an_object() {
        let objects = hookbench_programs::BUILT_IN.iter().map(|(name, _)| *name);
        assert!(objects.eq(BuiltIn::VARIANTS.iter().map(<&str>::from)));
    }
}
