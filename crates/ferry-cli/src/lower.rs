//! `ferry lower`: reads a description, and writes its LLVM IR.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ferry_lower::Program;

#[derive(clap::Args)]
pub struct Arguments {
    /// The description, in TOML
    file: PathBuf,
    /// The calls to emit
    #[arg(long, value_enum, ignore_case = true, default_value_t = Abi::Current)]
    abi: Abi,
    /// A device image to embed, besides those that the description names; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,
    /// Write the IR here instead of to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Abi {
    /// Classic Flang's: kernels have an underscore after their names
    Classic,
    /// Clang 22's: kernels take a launch environment before their arguments
    Current,
}

impl Arguments {
    /// Returns what is to be printed. After an error nothing has been written.
    pub fn run(&self) -> Result<String> {
        let with_line = |error| anyhow!("{error:#}");
        let mut program = Program::read(&self.file).map_err(with_line)?;
        for path in &self.images {
            let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            program.image(bytes).with_context(|| path.display().to_string())?;
        }
        let abi = match self.abi {
            Abi::Classic => ferry_lower::Abi::Classic,
            Abi::Current => ferry_lower::Abi::Current,
        };
        let ir = program.lower(abi).map_err(with_line)?;
        let Some(path) = &self.output else { return Ok(ir) };
        ensure!(!self.reads(path), "{} is an input; give -o another file", path.display());
        std::fs::write(path, ir).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(String::new())
    }

    /// Whether `path` leads to one of the inputs on the command line.
    fn reads(&self, path: &Path) -> bool {
        let Some(path) = path.canonicalize().ok().filter(|path| path.is_file()) else { return false };
        self.images.iter().chain([&self.file]).any(|input| input.canonicalize().is_ok_and(|input| input == path))
    }
}
