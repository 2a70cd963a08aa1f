//! The symbols of the built library.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ferry_tests::toolchain::{Llvm, tested_versions};
use ferry_tests::{libdir, output, root};

/// Record-and-replay, the CUDA kernel-language calls, and a hook that only LLVM's own plugins call.
const UNSUPPORTED: [&str; 6] = [
    "__tgt_activate_record_replay",
    "__tgt_target_kernel_replay",
    "llvmLaunchKernel",
    "__llvmPushCallConfiguration",
    "__llvmPopCallConfiguration",
    "ompt_libomptarget_connect",
];

/// As `NAME@@VERSION`.
fn exports(folder: &Path) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "--format=just-symbols"]).arg(folder.join("libomptarget.so"));
    output(&mut nm).unwrap().lines().filter(|&name| name != "VERS1.0").map(String::from).collect()
}

#[test]
fn the_library_exports_its_list_and_nothing_else() {
    let list = std::fs::read_to_string(root().join("crates/front/llvm/libomptarget/exports.txt")).unwrap();
    let names = list.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    assert_eq!(exports(libdir()), names.map(|name| format!("{name}@@VERS1.0")).collect());
}

#[test]
fn nothing_that_llvm_exports_is_missing() {
    let ours = exports(libdir());
    for version in tested_versions() {
        let theirs = exports(&Llvm::new(version).libdir);
        let unsupported =
            |name: &&String| name.starts_with("_ZN4llvm") || UNSUPPORTED.contains(&name.trim_end_matches("@@VERS1.0"));
        assert!(theirs.contains("__tgt_register_lib@@VERS1.0"));
        assert_eq!(Vec::from_iter(theirs.difference(&ours).filter(|name| !unsupported(name))), [""; 0], "{version}");
    }
}

#[test]
fn the_library_needs_only_the_c_runtime_and_is_never_unloaded() {
    let dynamic = output(Command::new("readelf").arg("--dynamic").arg(libdir().join("libomptarget.so"))).unwrap();
    for needed in dynamic.lines().filter(|line| line.contains("(NEEDED)")) {
        assert!(["[libc.", "[libm.", "[libgcc_s.", "[ld-linux"].iter().any(|name| needed.contains(name)), "{needed}");
    }
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
}
