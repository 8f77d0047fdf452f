//! `--offload` and `--no-offload`, for every command that sends long messages.

use crate::link::Offload;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct OffloadArgs {
    /// Use segmentation offload to every peer: faster, but with a UDP checksum, which is untested on a ConnectX [default: only to softroce, on a virtual interface]
    #[arg(long, requires = "iface")]
    offload: bool,

    /// Send single frames also to softroce
    #[arg(long, conflicts_with = "offload")]
    no_offload: bool,
}

impl From<OffloadArgs> for Offload {
    fn from(args: OffloadArgs) -> Offload {
        match (args.offload, args.no_offload) {
            (true, _) => Offload::On,
            (_, true) => Offload::Off,
            _ => Offload::Agreed,
        }
    }
}
