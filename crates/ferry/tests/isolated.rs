//! Devices are sought once in a process, so this test has one of its own.

#[test]
fn isolated_devices_are_refused_at_once() {
    // SAFETY: this is the process's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("FERRY_DEVICE", "isolated") };
    let error = ferry::devices().unwrap_err();
    assert!(error.kind() == ferry::ErrorKind::NoDevice && error.to_string().contains("FERRY_DEVICE"), "{error}");
}
