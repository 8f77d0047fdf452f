//! Runs the engine on a link.
