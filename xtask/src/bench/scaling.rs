//! How time and memory grow with the number of mappings and the size of a mapper.

use anyhow::Result;
use ferry_tests::output;
use ferry_tests::toolchain::{Llvm, NEWEST};

use super::{build, on_ferry, on_llvm};

pub fn run() -> Result<()> {
    let llvm = Llvm::install(NEWEST)?;
    let program = build(&llvm, "scaling", &[])?;
    // A process for each size, so that none starts with the memory of another.
    let row = |workload: &str, count: u32| {
        output(on_ferry(&program, &llvm).args([workload, &count.to_string()])).map(|cells| print!("| {count} {cells}"))
    };
    println!("| mappings | enter, ns | look up, ns | exit, ns | bookkeeping, bytes |\n|--:|--:|--:|--:|--:|");
    [10_000, 100_000, 1_000_000, 5_000_000].into_iter().try_for_each(|count| row("table", count))?;
    println!("\n| structs in a mapper | there and back, ns each |\n|--:|--:|");
    [1000, 10_000, 100_000, 1_000_000].into_iter().try_for_each(|count| row("mapper", count))?;
    for (name, mut command) in [("ferry", on_ferry(&program, &llvm)), ("LLVM", on_llvm(&program, &llvm))] {
        print!("\npeak memory of one region on {name}: {}", output(&mut command)?);
    }
    Ok(())
}
