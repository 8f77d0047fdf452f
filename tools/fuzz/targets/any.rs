//! Runs the target that `SOFTROCE_FUZZ` names. One program serves all, since each takes long to link.
#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<softroce_fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("SOFTROCE_FUZZ").unwrap_or_default();
    let found = softroce_fuzz::TARGETS
        .iter()
        .find(|(known, _)| *known == name);
    found.expect("SOFTROCE_FUZZ names a target").1
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| TARGET(data));
