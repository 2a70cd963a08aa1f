//! The profiler's page in a real browser.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::toolchain::{Llvm, NEWEST, install};
use ferry_tests::{clean_command, ferry, is_root, output, root};

pub fn run() -> Result<()> {
    install(&["chromium", "fonts-dejavu-core"])?;
    let (llvm, folder) = (Llvm::install(NEWEST)?, tempfile::tempdir()?);
    let page = folder.path().join("page.html");
    let profile = |source: &str, name: &str| {
        llvm.build(&root().join(source), &folder.path().join(name), &[], &[])?;
        let mut command = clean_command(ferry(), &[&llvm.libdir]);
        output(command.args(["profile", "--html", "page.html", &format!("./{name}"), "exit"]).current_dir(&folder))
    };

    profile("tests/programs/profile/runs.cpp", "runs")?;
    let document = browse(&page, &["--dump-dom"])?;
    // Attribute values are skipped, since a browser may write their angle brackets as they are.
    let markup: String = document.split("title=\"").map(|part| part.split_once('"').map_or(part, |it| it.1)).collect();
    ensure!(!markup.contains("<img") && !markup.contains("<double"), "a name became markup:\n{document}");
    ensure!(markup.contains("<td>&lt;img src=x onerror=alert(1)&gt;"), "the file's name is missing:\n{document}");
    ensure!(markup.matches("<div class=\"kernel\"").count() == 16, "the timeline lacks kernels:\n{document}");

    profile("examples/profiling/jacobi.c", "jacobi")?;
    std::fs::write(
        &page,
        std::fs::read_to_string(&page)?.replace(" checked>", ">").replace("id=\"zoom4\"", "id=\"zoom4\" checked"),
    )?;
    let picture = root().join("docs/profile.png");
    browse(&page, &["--window-size=1280,1190", "--hide-scrollbars", &format!("--screenshot={}", picture.display())])?;
    println!("the page is sound; wrote {}", picture.display());
    Ok(())
}

fn browse(page: &Path, options: &[&str]) -> Result<String> {
    let (mut chromium, home) = (Command::new("chromium"), tempfile::tempdir()?);
    chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
    chromium.args(["--disable-background-networking", "--disable-component-update"]);
    // Chromium refuses to start its sandbox as root.
    chromium.args(is_root()?.then_some("--no-sandbox"));
    output(chromium.arg(format!("--user-data-dir={}", home.path().display())).args(options).arg(page))
}
