//! Every identifier that a report can carry, with its texts. An identifier never changes.

use std::fmt;

pub use basis::Basis;
pub use causes::Cause;
pub use rules::Rule;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Normal on a network, or something that could not be checked.
    Note,
    /// It works, but is likely a mistake or may not work with every peer.
    Warning,
    /// A correct peer would refuse it, or a connection failed.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["note", "warning", "error"][*self as usize])
    }
}

/// Holds one file's entries, as a macro that appends them to the input of `catalogue!`.
macro_rules! topic {
    ($($entries:tt)*) => { topic_with_dollar! { ($) $($entries)* } };
}

// A macro that defines a macro must be given the `$` of the inner one.
macro_rules! topic_with_dollar {
    (($d:tt) $($entries:tt)*) => {
        macro_rules! append {
            ($d($d before:tt)*) => { catalogue! { $d($d before)* $($entries)* } };
        }
        pub(super) use append;
    };
}

/// Declares an enum with one `$entry` for each variant of the listed topics. An entry has an `id`.
macro_rules! catalogue {
    ([$topic:ident $($topics:ident)*] $($rest:tt)*) => {
        $topic::append! { [$($topics)*] $($rest)* }
    };
    ([] $(#[$doc:meta])* $name:ident, $entry:ident; $($variant:ident { $($field:ident: $value:expr),* $(,)? })*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($variant),*
        }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];

            pub fn entry(self) -> &'static $entry {
                static ENTRIES: &[$entry] = &[$($entry { $($field: $value),* }),*];
                &ENTRIES[self as usize]
            }

            pub fn id(self) -> &'static str {
                self.entry().id
            }

            pub fn from_id(id: &str) -> Option<$name> {
                Self::ALL.iter().copied().find(|item| item.id().eq_ignore_ascii_case(id))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.id())
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.id())
            }
        }
    };
}

mod basis;
mod causes;
mod rules;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_are_unique() {
        let rules = Rule::ALL.iter().map(|rule| rule.id());
        let mut ids: Vec<_> = rules
            .chain(Cause::ALL.iter().map(|cause| cause.id()))
            .collect();
        ids.sort_unstable();
        let repeated: Vec<_> = ids.windows(2).filter(|pair| pair[0] == pair[1]).collect();
        assert!(repeated.is_empty(), "{repeated:?}");
    }
}
