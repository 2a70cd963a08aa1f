//! The suite that every back end passes, on the stand-in driver.

use std::ffi::CString;

use ferry_cuda::CudaBackend;
use ferry_device::Backend;
use ferry_gpu::GpuOptions;

#[test]
fn a_gpu_of_the_stand_in_driver_passes_the_suite() {
    let driver = ferry_tests::stand_in::folder().join("libcuda.so.1");
    let driver = CString::new(driver.into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the path is a C string.
    assert!(!unsafe { libc::dlopen(driver.as_ptr(), libc::RTLD_NOW) }.is_null());
    for copy_threads in [1, 3] {
        let backend = CudaBackend::new(GpuOptions { copy_threads: Some(copy_threads), ..GpuOptions::default() });
        let device = backend.devices().unwrap().remove(0);
        assert_eq!(device.info().name, "Stand-in GPU 0");
        ferry_device::testing::suite::run(&*device);
    }
}
