//! Takes the picture of the profiler's page for the manual.

use anyhow::Result;
use ferry_tests::browser::browse;
use ferry_tests::toolchain::{Llvm, NEWEST, install};
use ferry_tests::{clean_command, ferry, output, root};

pub fn run() -> Result<()> {
    install(&["chromium", "fonts-dejavu-core"])?;
    let (llvm, folder) = (Llvm::install(NEWEST)?, tempfile::tempdir()?);
    llvm.build(&root().join("examples/profiling/jacobi.c"), &folder.path().join("jacobi"), &[], &[])?;
    let mut command = clean_command(ferry(), &[&llvm.libdir]);
    output(command.args(["profile", "--html", "page.html", "./jacobi"]).current_dir(&folder))?;

    let (page, picture) = (folder.path().join("page.html"), root().join("docs/profile.png"));
    let unchecked = std::fs::read_to_string(&page)?.replace(" checked>", ">");
    std::fs::write(&page, unchecked.replace("id=\"zoom4\"", "id=\"zoom4\" checked"))?;
    browse(&page, &["--window-size=1280,1190", "--hide-scrollbars", &format!("--screenshot={}", picture.display())])?;
    println!("wrote {}", picture.display());
    Ok(())
}
