//! `dlopen` of the real libraries, and the sanitizers' settings.

use std::ffi::{CStr, c_char, c_void};

use crate::mappings::next;

/// Also as a wheel bundles it, with a hash in its name.
fn is_replaced(path: &[u8]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
    let rest = (name.strip_prefix(b"libibverbs")).or(name.strip_prefix(b"librdmacm"));
    rest.is_some_and(|rest| {
        let is_of_hash = |byte: &&u8| **byte == b'-' || byte.is_ascii_hexdigit();
        rest[rest.iter().take_while(is_of_hash).count()..].starts_with(b".so")
    })
}

/// It is returned in two registers.
#[repr(C)]
struct Call {
    function: *const c_void,
    path: *const c_char,
}

unsafe extern "C" fn choose(path: *const c_char) -> Call {
    // SAFETY: it is a string or null, and the function is not called with this type.
    unsafe {
        let is_us = !path.is_null() && is_replaced(CStr::from_ptr(path).to_bytes());
        Call {
            function: next!(dlopen: unsafe extern "C" fn()) as *const c_void,
            path: if is_us {
                c"libibverbs.so.1".as_ptr()
            } else {
                path
            },
        }
    }
}

/// It jumps to the real one, which searches the paths of whoever its return address belongs to.
#[unsafe(naked)]
#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn dlopen() {
    cfg_select! {
        target_arch = "x86_64" => {
            std::arch::naked_asm!("push rsi; call {}; pop rsi; mov rdi, rdx; jmp rax", sym choose)
        }
        target_arch = "aarch64" => {
            std::arch::naked_asm!(
                "stp x1, x30, [sp, -16]!; bl {}; mov x16, x0; mov x0, x1; ldp x1, x30, [sp], 16; br x16",
                sym choose
            )
        }
        target_arch = "riscv64" => {
            std::arch::naked_asm!(
                "addi sp, sp, -16; sd ra, 0(sp); sd a1, 8(sp); call {}; mv t1, a0; mv a0, a1",
                "ld a1, 8(sp); ld ra, 0(sp); addi sp, sp, 16; jr t1",
                sym choose
            )
        }
    }
}

/// For a job that sets `ASAN_OPTIONS` anew.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// As `softroce run` gives them in `TSAN_OPTIONS`, for a job that has suppressions of its own.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"race:libsoftroce_verbs.so\n".as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_libraries_are_replaced() {
        for name in [
            "libibverbs.so",
            "/usr/lib/librdmacm.so.1",
            "x.libs/libibverbs-0af3c2e1.so.1.14.48.0",
        ] {
            assert!(is_replaced(name.as_bytes()), "{name}");
        }
        for name in [
            "libibverbs/libmlx5.so",
            "libibverbs_wrap.so",
            "librdmacm-shim.so",
            "",
        ] {
            assert!(!is_replaced(name.as_bytes()), "{name}");
        }
    }
}
