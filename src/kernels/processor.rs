//! What this processor is fast at, where its instruction set alone does not tell.

use std::sync::LazyLock;

/// That of Zen 3 and Zen 4.
const ZEN_4_FAMILY: u32 = 0x19;

/// `None` for any other maker's. It is asked for once, since that is slow in a virtual machine.
static AMD_FAMILY: LazyLock<Option<u32>> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" {
        let version = std::arch::x86_64::__cpuid(1).eax;
        return Some((version >> 8 & 0xf) + (version >> 20 & 0xff));
    }
    None
});

/// Whether its peak is twice that of AVX2. Zen 4 has AVX-512, but multiplies 256 bits at a time.
pub(super) fn multiplies_512_bits() -> bool {
    has_avx512() && *AMD_FAMILY != Some(ZEN_4_FAMILY)
}

/// AMD's have twice the peak in bfloat16, and Intel's Sapphire Rapids has half.
pub(super) fn is_faster_in_bf16() -> bool {
    has_bf16() && AMD_FAMILY.is_some()
}

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return pulp::x86::V4::is_available();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

pub(super) fn has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return has_avx512() && is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
