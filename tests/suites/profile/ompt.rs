//! OMPT tools on ferry, and beside LLVM's runtime.

use anyhow::Result;
use ferry_tests::case::Case;
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, output, root};
use tempfile::TempDir;

use crate::{Bench, build};

#[test]
fn tools_get_what_the_specification_promises() -> Result<()> {
    let (folder, llvm) = (TempDir::new()?, Llvm::new(NEWEST));
    for case in Case::all_in(&root().join("tests/programs/ompt"), &["c"])?.iter().filter(|it| it.name() != "events") {
        let command = case.build(&llvm, folder.path())?;
        for device in ["cpu", "isolated"] {
            case.check(&command, &[&llvm.libdir], &[("FERRY_DEVICE", device)]).map_err(|it| it.context(case.name()))?;
        }
    }
    Ok(())
}

/// ferry decides for a whole construct, so it allocates all items before it copies any. LLVM goes item by item.
fn with_data_operations_sorted(events: &str) -> Vec<&str> {
    let mut lines: Vec<_> = events.lines().collect();
    lines.split_mut(|line| !line.starts_with("data")).for_each(<[_]>::sort_unstable);
    lines
}

#[test]
fn tools_get_the_events_that_llvm_gives() -> Result<()> {
    let program = build(NEWEST, "tests/programs/ompt/events.c", &[]);
    for form in ["emi", "plain"] {
        let ours = output(Bench::new().ferry(NEWEST, "run", &program).env("FORM", form))?;
        let theirs = output(clean_command(&program, &[&Llvm::new(NEWEST).libdir]).env("FORM", form))?;
        // LLVM starts devices that are never used, tells of no unloading, and copies a pointer before it attaches it.
        let expected = theirs.lines().filter(|line| !line.starts_with("device") || line.starts_with("device 1"));
        let expected = expected.map(|line| match line {
            "device 1 finalize" => format!("device 1 unload\n{line}\n"),
            _ if line.starts_with("data 2") => line.replace("bytes=16", "bytes=8") + "\n",
            _ => format!("{line}\n"),
        });
        assert_eq!(with_data_operations_sorted(&ours), with_data_operations_sorted(&expected.collect::<String>()));
    }
    Ok(())
}
