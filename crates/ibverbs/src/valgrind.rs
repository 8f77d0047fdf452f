//! A client request of valgrind's: instructions that do nothing on a real CPU.

/// A NIC sends bytes that the program never set, and valgrind sees nothing. So our copy of them counts as set.
#[inline]
pub fn mark_defined(bytes: &mut [u8]) {
    const MAKE_MEM_DEFINED: usize = 0x4d43_0002;
    let start = bytes.as_mut_ptr().expose_provenance();
    let _request = [MAKE_MEM_DEFINED, start, bytes.len(), 0, 0, 0];
    // SAFETY: the rotations add up to none, and valgrind only reads the request.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") &_request, inout("rdx") 0 => _, options(nostack)
        );
    }
}
