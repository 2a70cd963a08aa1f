//! The suite that every back end passes, through the real liboffload, on the stand-ins for NVIDIA's and AMD's drivers.

use ferry_device::Backend;
use ferry_gpu::GpuOptions;
use ferry_liboffload::LiboffloadBackend;
use ferry_model::Vendor;

/// liboffload opens the drivers by name, so the test starts again with their folders on the loader's path.
#[test]
fn the_gpus_of_both_stand_ins_pass_the_suite() {
    let folder = ferry_tests::stand_in::folder();
    if !std::env::var("LD_LIBRARY_PATH").is_ok_and(|path| path.starts_with(&*folder.to_string_lossy())) {
        let amd = tempfile::tempdir().unwrap();
        ferry_tests::amd::build_stand_in(amd.path()).unwrap();
        let mut again = ferry_tests::clean_command(std::env::current_exe().unwrap(), &[folder, amd.path()]);
        return assert!(ferry_tests::output(&mut again).unwrap().contains("1 passed"));
    }
    for (vendor, name) in [(Vendor::Nvidia, "Stand-in GPU 0"), (Vendor::Amd, "Stand-in AMD GPU")] {
        let device = LiboffloadBackend::new(vendor, GpuOptions::default()).devices().unwrap().remove(0);
        assert_eq!(device.info().name, name);
        ferry_device::testing::suite::run(&*device);
    }
}
