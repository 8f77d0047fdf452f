//! One file per command: arguments and wiring only.

mod input;
