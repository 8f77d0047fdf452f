//! `softroce check`: every mistake in a capture, in one pass.

use super::exit::Outcome;
pub use super::judging::Args;

pub fn run(args: Args) -> Outcome {
    let outputs = args.outputs();
    args.judge(outputs, false)?.report("check", None)
}
