use ferry_cpu::{CpuBackend, CpuOptions};
use ferry_device::Backend;

#[test]
fn a_cpu_device_passes_the_suite() {
    for copy_threads in [1, 3] {
        let backend = CpuBackend::new(CpuOptions { copy_threads: Some(copy_threads), ..CpuOptions::default() });
        ferry_device::testing::suite::run(&*backend.devices().unwrap()[0]);
    }
}
