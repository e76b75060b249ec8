//! Which program a case measures, and whose it is.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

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

/// Every name reads back as what it was written from, since only a user's has a colon.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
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

impl FromStr for ProgramName {
    type Err = Infallible;

    /// A result may name a user's program in one word, if its file and function have the same name.
    fn from_str(text: &str) -> Result<Self, Infallible> {
        let (file, function) = text.rsplit_once(':').unwrap_or((text, text));
        Ok(text.parse().map_or_else(
            |_| Self::Users {
                file: file.into(),
                function: function.into(),
            },
            Self::BuiltIn,
        ))
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn a_users_program_stays_one_whatever_it_is_called() {
        for (file, function) in [
            ("pass", "pass"),
            ("firewall", "firewall"),
            ("a:b.o", "drop"),
        ] {
            let (file, function) = (file.into(), function.into());
            let name = ProgramName::Users { file, function };
            assert_eq!(name.to_string().parse(), Ok(name));
        }
        assert!(matches!("firewall".parse(), Ok(ProgramName::Users { .. })));
    }

    #[test]
    fn every_built_in_program_has_an_object() {
        let objects = hookbench_programs::BUILT_IN.iter().map(|(name, _)| *name);
        assert!(objects.eq(BuiltIn::VARIANTS.iter().map(<&str>::from)));
    }
}
