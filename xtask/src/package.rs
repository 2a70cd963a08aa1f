//! `cargo xtask package`: a Debian package and a tarball, both of the tree that `ferry install` lays out.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use ferry_tests::toolchain::install;
use ferry_tests::{cargo, output, root, run, target_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Arguments {
    /// Pack this command, instead of a new release build with MPI
    #[arg(long, value_name = "FILE")]
    ferry: Option<PathBuf>,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let ferry = self.ferry.map_or_else(build, Ok)?;
        let out = self.out.unwrap_or_else(|| target_folder().join("dist"));
        fs::create_dir_all(&out)?;
        let name = format!("ferry-{VERSION}-x86_64-linux");
        let (tarball, deb) = (out.join(format!("{name}.tar.gz")), out.join(format!("ferry_{VERSION}_amd64.deb")));

        let stage = tempfile::tempdir()?;
        let (stage, prefix) = (stage.path(), stage.path().join(&name));
        output(Command::new(ferry).arg("install").arg(&prefix))?;
        add_documents(&prefix.join("share/doc/ferry"))?;
        open_to_all(stage)?;
        let mut tar = Command::new("tar");
        run(tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"]).arg(&tarball).arg("-C").arg(stage).arg(&name))?;

        fs::rename(prefix, stage.join("usr"))?;
        make_deb(stage, &deb)?;
        println!("{}\n{}", tarball.display(), deb.display());
        Ok(())
    }
}

fn build() -> Result<PathBuf> {
    install(&["libopenmpi-dev", "libclang-dev"])?;
    run(cargo().args(["build", "--locked", "--release", "--package", "ferry-cli"]).env("FERRY_MPI", "on"))?;
    Ok(target_folder().join("release/ferry"))
}

fn add_documents(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let entries = fs::read_dir(root())?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let documents = entries.filter(|name| {
        ["docs", "examples"].contains(&name.as_str()) || name.ends_with(".md") || name.starts_with("LICENSE")
    });
    run(Command::new("cp").arg("-r").args(documents).arg(folder).current_dir(root()))
}

/// The packer's umask is not the user's concern.
fn open_to_all(folder: &Path) -> Result<()> {
    run(Command::new("chmod").args(["-R", "u+w,go=u-w"]).arg(folder))
}

fn make_deb(stage: &Path, deb: &Path) -> Result<()> {
    let share = stage.join("usr/share");
    // Debian's zsh looks for a package's completions only here.
    fs::rename(share.join("zsh/site-functions"), share.join("zsh/vendor-completions"))?;

    let fields = debian_fields(stage)?;
    for (template, place) in [
        ("changelog", "usr/share/doc/ferry/changelog"),
        ("copyright", "usr/share/doc/ferry/copyright"),
        ("lintian-overrides", "usr/share/lintian/overrides/ferry"),
        ("control", "DEBIAN/control"),
    ] {
        let (text, place) = (fs::read_to_string(root().join("xtask/debian").join(template))?, stage.join(place));
        fs::create_dir_all(place.parent().unwrap_or(stage))?;
        fs::write(place, fields.iter().fold(text, |text, (field, value)| text.replace(field, value)))?;
    }
    run(Command::new("gzip").arg("-9nr").args(["man", "doc/ferry/changelog"]).current_dir(share))?;
    open_to_all(stage)?;
    output(Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).arg(stage).arg(deb))
        .map(drop)
}

/// The values for the templates in `xtask/debian`.
fn debian_fields(stage: &Path) -> Result<[(&'static str, String); 5]> {
    let word = |text: String, index| text.split_whitespace().nth(index).map(String::from).context("no answer");
    // Debian's own tools read these two.
    let name = std::env::var("DEBFULLNAME").unwrap_or_else(|_| "The ferry authors".into());
    let address = std::env::var("DEBEMAIL").map_or_else(|_| String::new(), |address| format!(" <{address}>"));
    Ok([
        ("@VERSION@", VERSION.into()),
        ("@MAINTAINER@", name + &address),
        ("@DATE@", output(Command::new("date").arg("--rfc-email"))?.trim().into()),
        ("@GLIBC@", word(output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?, 1)?),
        ("@KIBIBYTES@", word(output(Command::new("du").args(["-sk", "--apparent-size"]).arg(stage))?, 0)?),
    ])
}
