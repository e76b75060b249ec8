//! Names an arm64 core by its Main ID Register, as /proc/cpuinfo has no name for it.

/// The numbers are those of the kernel's `arch/arm64/include/asm/cputype.h`.
fn implementer(number: u64) -> Option<&'static str> {
    Some(match number {
        0x41 => "Arm",
        0x42 => "Broadcom",
        0x43 => "Cavium",
        0x46 => "Fujitsu",
        0x48 => "HiSilicon",
        0x4e => "NVIDIA",
        0x50 => "APM",
        0x51 => "Qualcomm",
        0x61 => "Apple",
        0x6d => "Microsoft",
        0xc0 => "Ampere",
        _ => return None,
    })
}

fn part(implementer: u64, number: u64) -> Option<&'static str> {
    Some(match (implementer, number) {
        (0x41, 0xd03) => "Cortex-A53",
        (0x41, 0xd05) => "Cortex-A55",
        (0x41, 0xd07) => "Cortex-A57",
        (0x41, 0xd08) => "Cortex-A72",
        (0x41, 0xd09) => "Cortex-A73",
        (0x41, 0xd0b) => "Cortex-A76",
        (0x41, 0xd0c) => "Neoverse N1",
        (0x41, 0xd40) => "Neoverse V1",
        (0x41, 0xd41) => "Cortex-A78",
        (0x41, 0xd42) => "Cortex-A78AE",
        (0x41, 0xd49) => "Neoverse N2",
        (0x41, 0xd4f) => "Neoverse V2",
        (0x41, 0xd80) => "Cortex-A520",
        (0x41, 0xd81) => "Cortex-A720",
        (0x41, 0xd84) => "Neoverse V3",
        (0x41, 0xd85) => "Cortex-X925",
        (0x41, 0xd87) => "Cortex-A725",
        (0x41, 0xd8e) => "Neoverse N3",
        (0x43, 0x0a1) => "ThunderX",
        (0x43, 0x0af) => "ThunderX2",
        (0x46, 0x001) => "A64FX",
        (0x48, 0xd01) => "TSV110",
        (0x51, 0x001) => "Oryon",
        (0x61, 0x022 | 0x024 | 0x028) => "M1 Icestorm",
        (0x61, 0x023 | 0x025 | 0x029) => "M1 Firestorm",
        (0x61, 0x032 | 0x034 | 0x038) => "M2 Blizzard",
        (0x61, 0x033 | 0x035 | 0x039) => "M2 Avalanche",
        (0x6d, 0xd49) => "Azure Cobalt 100",
        (0xc0, 0xac3 | 0xac4) => "AmpereOne",
        _ => return None,
    })
}

/// `register` is sysfs's `midr_el1`, such as `0x00000000413fd0c1`. An unknown core is named by
/// number.
pub fn name(register: &str) -> Option<String> {
    let register = u64::from_str_radix(register.strip_prefix("0x")?, 16).ok()?;
    let (maker, number) = (register >> 24 & 0xff, register >> 4 & 0xfff);
    let core = part(maker, number).map_or(format!("part {number:#05x}"), String::from);
    Some(match implementer(maker) {
        Some(maker) => format!("{maker} {core}"),
        None => format!("implementer {maker:#04x} {core}"),
    })
}
