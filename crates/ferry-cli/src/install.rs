//! `ferry install`. The packages are made with it too. No file names the prefix, so the tree can be moved.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::carried::{self, BUILD, EXECUTABLE, Existing, PLAIN};
use crate::flags;
use crate::libdir::{INSTALLED, STAMP};

const TEMPLATES: [(&str, &str); 4] = [
    ("lib/pkgconfig/ferry.pc", include_str!("../templates/ferry.pc")),
    ("lib/pkgconfig/ferry-fortran.pc", include_str!("../templates/ferry-fortran.pc")),
    ("lib/cmake/Ferry/FerryConfig.cmake", include_str!("../templates/FerryConfig.cmake")),
    ("lib/cmake/Ferry/FerryConfigVersion.cmake", include_str!("../templates/FerryConfigVersion.cmake")),
];

const COMPLETIONS: [(&str, Shell); 3] = [
    ("share/bash-completion/completions/ferry", Shell::Bash),
    ("share/zsh/site-functions/_ferry", Shell::Zsh),
    ("share/fish/vendor_completions.d/ferry.fish", Shell::Fish),
];

pub fn install(prefix: &Path, command: clap::Command) -> Result<String> {
    install_library(&prefix.join(INSTALLED))?;
    let texts = build_files().into_iter().chain(completions(&command)).chain(manual_pages(command)?);
    for File { path, text } in texts {
        carried::replace(&prefix.join(path), &text, PLAIN)?;
    }
    let program = prefix.join("bin/ferry");
    let own_file = fs::read("/proc/self/exe").context("cannot read this command's own file")?;
    carried::replace(&program, &own_file, EXECUTABLE)?;
    Ok(format!("installed {}\n", program.display()))
}

fn install_library(libdir: &Path) -> Result<()> {
    let stamp = |text: &str| carried::replace(&libdir.join(STAMP), text.as_bytes(), PLAIN);
    // While the folder holds parts of two builds, it must pass for neither.
    stamp("")?;
    carried::write_all(libdir, Existing::Replace)?;
    // An earlier build may have had MPI, where this one has none.
    let mpi_part = libdir.join(ferry_remote::MPI_PART);
    if !carried::has(ferry_remote::MPI_PART) && mpi_part.exists() {
        fs::remove_file(&mpi_part).with_context(|| format!("cannot remove {}", mpi_part.display()))?;
    }
    stamp(&format!("{BUILD}\n"))
}

struct File {
    /// Below the prefix.
    path: String,
    text: Vec<u8>,
}

/// For pkg-config and CMake, which both have the library's folder in the variable `ferry_libdir`.
fn build_files() -> [File; TEMPLATES.len()] {
    TEMPLATES.map(|(path, template)| {
        let text = template
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
            .replace("@FORTRAN@", &flags::fortran("${ferry_libdir}"));
        File { path: path.into(), text: text.into() }
    })
}

fn completions(command: &clap::Command) -> [File; COMPLETIONS.len()] {
    COMPLETIONS.map(|(path, shell)| {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), "ferry", &mut text);
        File { path: path.into(), text }
    })
}

fn manual_pages(command: clap::Command) -> Result<Vec<File>> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let page = |subject: &clap::Command| {
        let page = clap_mangen::Man::new(subject.clone()).source(concat!("ferry ", env!("CARGO_PKG_VERSION")));
        let mut text = Vec::new();
        page.render(&mut text)?;
        Ok(File { path: format!("share/man/man1/{}", page.get_filename()), text })
    };
    std::iter::once(&command).chain(command.get_subcommands()).map(page).collect()
}
