//! From addresses in a live process to its source.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ferry_check_wire::{Frame, Member, Span};

use crate::debug_info::{DebugInfo, Line};
use crate::{locals, members};

/// A defect that shows in one of these is their caller's.
const RUNTIME_LIBRARIES: [&str; 13] = [
    "libc.",
    "libc-",
    "libc++",
    "ld-",
    "libstdc++",
    "libomp",
    "libgomp",
    "libgfortran",
    "libferry",
    "libm.",
    "libclang_rt.",
    "libasan.",
    "libtsan.",
];
const SYSTEM_SOURCES: [&str; 4] = ["/usr/include/", "/usr/lib/", "/include/c++/", "/flang-rt/"];

/// A line of `/proc/PID/maps` that shows a file.
struct Area {
    span: Span,
    /// Whether it shows the file from its first byte.
    is_start: bool,
    /// The device and the inode.
    file: (String, u64),
    path: String,
}

fn areas(process: u32) -> Vec<Area> {
    let area = |line: &str| {
        let [span, _, offset, device, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else { return None };
        let (begin, end) = span.split_once('-')?;
        let span = Span { begin: usize::from_str_radix(begin, 16).ok()?, end: usize::from_str_radix(end, 16).ok()? };
        Some(Area {
            span,
            is_start: u64::from_str_radix(offset, 16) == Ok(0),
            file: (device.into(), inode.parse().ok().filter(|&inode| inode != 0)?),
            path: path.trim().into(),
        })
    };
    let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(area).collect()
}

impl Area {
    /// A device image has no path, and its process keeps it open.
    fn readable_path(&self, process: u32) -> Option<PathBuf> {
        if !self.path.ends_with(" (deleted)") {
            return Some(self.path.as_str().into());
        }
        let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).ok()?.flatten().map(|entry| entry.path());
        let is_it = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.ino() == self.file.1);
        descriptors.chain([format!("/proc/{process}/exe").into()]).find(is_it)
    }

    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Symbols {
    files: HashMap<(String, u64), Option<DebugInfo>>,
}

impl Symbols {
    /// The file that is mapped at or below `address`, and what must be taken off an address to get the file's own.
    fn file_at(&mut self, process: u32, areas: &[Area], address: usize) -> Option<(&DebugInfo, usize)> {
        let area = areas.iter().rfind(|area| area.span.begin <= address)?;
        if RUNTIME_LIBRARIES.iter().any(|name| area.name().starts_with(name)) {
            return None;
        }
        let info =
            self.files.entry(area.file.clone()).or_insert_with(|| DebugInfo::read(&area.readable_path(process)?));
        // A sanitizer maps the file a second time, to read its symbols.
        let first =
            areas.iter().rfind(|other| other.file == area.file && other.is_start && other.span.begin <= address)?;
        info.as_ref().map(|info| (info, first.span.begin.wrapping_sub(info.start)))
    }

    /// The program's own lines in a call stack, innermost first.
    pub fn lines(&mut self, process: u32, stack: &[usize]) -> Vec<Line> {
        let (areas, mut lines) = (areas(process), Vec::new());
        for &code in stack {
            lines.extend(
                self.file_at(process, &areas, code)
                    .into_iter()
                    .flat_map(|(info, bias)| info.lines(code.wrapping_sub(bias))),
            );
        }
        lines.retain(|line| !SYSTEM_SOURCES.iter().any(|folder| line.position.file.contains(folder)));
        lines
    }

    /// The variable at `address`. Only a local one comes with its name.
    pub fn extent(&mut self, process: u32, address: usize, frame: Option<Frame>) -> Option<(Span, String)> {
        let areas = areas(process);
        if let Some(frame) = &frame {
            let (info, bias) = self.file_at(process, &areas, frame.code)?;
            return locals::variable_at(info, frame, frame.code.wrapping_sub(bias), address);
        }
        let (info, bias) = self.file_at(process, &areas, address)?;
        let variable = info.variable_at(address.wrapping_sub(bias))?;
        Some((Span::new(variable.begin.wrapping_add(bias), variable.len()), String::new()))
    }

    /// The member at `offset` in what `expression` names, for the innermost code of `stack` that knows the variable.
    pub fn member(&mut self, process: u32, stack: &[usize], expression: &str, offset: usize) -> Option<Member> {
        let areas = areas(process);
        stack.iter().find_map(|&code| {
            let (info, bias) = self.file_at(process, &areas, code)?;
            let code = code.wrapping_sub(bias);
            members::at(info, code, info.lines(code).last()?.position.line, expression, offset)
        })
    }
}
