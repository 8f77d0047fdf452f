//! `--fault` and `--seed`.

use crate::connect::spec::{self, BenchSpec, FaultSpec};

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Faults on demand")]
pub struct FaultArgs {
    /// A fault to inject, such as drop,nth=5 or drop,dir=both,rate=1%
    ///
    /// Kinds: drop, duplicate, delay,by=TIME, reorder, corrupt, lose-ack, coalesce,
    /// delay-nak,by=TIME, credits; in the responder also rnr, nak,code=CODE, cnp and wrap.
    /// Packets are chosen by dir=in|out|both, op=, qpn=, psn=, nth=, every=, rate=, count= and again=.
    #[arg(long, value_name = "SPEC")]
    fault: Vec<FaultSpec>,

    /// The seed of the faults that have a rate [default: 0]
    #[arg(long, value_name = "N", value_parser = |text: &str| spec::parse_number(text, u64::MAX))]
    seed: Option<u64>,
}

impl FaultArgs {
    pub fn spec(self) -> BenchSpec {
        BenchSpec {
            faults: self.fault,
            seed: self.seed,
            ..BenchSpec::default()
        }
    }
}
