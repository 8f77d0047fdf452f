//! A bug of UCX's that shows on every device but an mlx5.
//!
//! From 1.22 a fence is a READ through a key that only an mlx5 has. Elsewhere UCX sends its mark for "no key", is
//! refused, and hangs. A READ of no bytes needs no key, and orders the requests before it just as well.

use std::sync::LazyLock;

use softroce_proto::transport::Remote;

use crate::abi::ibv_sge;
use crate::failure::warn;

const NO_KEY: u32 = 0xff;

/// Whether this READ is such a fence. The first one is reported.
pub fn is_fence_without_key(at: Remote, list: &[ibv_sge]) -> bool {
    static IS_UCX: LazyLock<bool> = LazyLock::new(|| {
        let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
        let is_loaded = String::from_utf8_lossy(&mappings).contains("/libuct_ib");
        if is_loaded {
            warn(
                "UCX's fence reads address 0 with R_Key 0xff, which is no key. This bug of UCX's hangs on every \
                 device but an mlx5; softroce sends an empty READ instead. Fix: Set UCX_FENCE_MODE=weak.",
            );
        }
        is_loaded
    });
    at.rkey == NO_KEY && at.va == 0 && matches!(list, [one] if one.length == 8) && *IS_UCX
}
