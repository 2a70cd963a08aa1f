//! Turns the host's address of a vtable or an `indirect` function into the device's, for a kernel that calls through it.

use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::HostAddr;

#[derive(Clone, Copy)]
struct Translation {
    device: u32,
    host: HostAddr,
    address: DeviceAddr,
    /// The load address of the image that has it.
    image: HostAddr,
}

/// By device and host address. Readers take no lock, since every virtual call of every thread comes here.
static TABLE: LazyLock<ArcSwap<Vec<Translation>>> = LazyLock::new(ArcSwap::default);

pub fn add(DeviceNum(device): DeviceNum, image: HostAddr, pairs: &[(HostAddr, DeviceAddr)]) {
    if !pairs.is_empty() {
        TABLE.rcu(|table| {
            let added = pairs.iter().map(|&(host, address)| Translation { device, host, address, image });
            let mut table = Vec::from_iter(table.iter().copied().chain(added));
            table.sort_by_key(|it| (it.device, it.host));
            table
        });
    }
}

pub fn remove(DeviceNum(device): DeviceNum, image: HostAddr) {
    TABLE.rcu(|table| Arc::new(table.iter().copied().filter(|it| (it.device, it.image) != (device, image)).collect()));
}

/// An address that is not known is taken for the device's own.
extern "C" fn look_up(host: HostAddr, device: u32) -> DeviceAddr {
    let table = TABLE.load();
    let found = table.binary_search_by_key(&(device, host), |it| (it.device, it.host));
    found.map_or(DeviceAddr::from_host(host), |index| table[index].address)
}

const STUB_LEN: usize = 10;

/// One stub for each device, which passes its number to [`look_up`].
#[unsafe(naked)]
extern "C" fn stubs() {
    std::arch::naked_asm!(
        ".set .Lferry_device, 0",
        ".rept {devices}",
        // `mov esi` and `jmp`, spelled out so that each has five bytes.
        ".byte 0xbe; .long .Lferry_device",
        ".byte 0xe9; .long 2f - . - 4",
        ".set .Lferry_device, .Lferry_device + 1",
        ".endr",
        "2: jmp {look_up}",
        devices = const DeviceNum::LIMIT,
        look_up = sym look_up,
    )
}

pub fn replacement(name: &[u8], number: DeviceNum) -> Option<usize> {
    (name == b"__llvm_omp_indirect_call_lookup").then(|| stubs as *const () as usize + STUB_LEN * number.index())
}
