//! Finds the local variable at an address of the stack.

use ferry_check_wire::{Frame, Span};
use ferry_symbols::entries::{Entry, follow, name, size};
use gimli::{EntriesTreeNode, Operation, Register, UnitRef, X86_64};

use crate::debug_info::{DebugInfo, Reader};

struct Search<'a> {
    unit: UnitRef<'a, Reader>,
    frame: &'a Frame,
    /// Where the frame's code is in the file.
    code: u64,
    found: Vec<(Span, String)>,
}

/// Only a variable of fixed size at a fixed place is found. Of several that share the place, the longest counts.
pub fn variable_at(info: &DebugInfo, frame: &Frame, code: usize, address: usize) -> Option<(Span, String)> {
    let unit = info.context.find_dwarf_and_unit(code as u64).skip_all_loads()?;
    let mut search = Search { unit, frame, code: code as u64, found: Vec::new() };
    search.visit(unit.entries_tree(None).ok()?.root().ok()?, None).ok()?;
    search.found.into_iter().filter(|(variable, _)| variable.holds(address)).max_by_key(|(variable, _)| variable.end)
}

impl Search<'_> {
    /// Collects the variables below `node` that are in scope.
    fn visit(&mut self, node: EntriesTreeNode<'_, '_, Reader>, base: Option<usize>) -> gimli::Result<()> {
        let mut children = node.children();
        while let Some(child) = children.next()? {
            let entry = child.entry();
            match entry.tag() {
                gimli::DW_TAG_variable => self.found.extend(self.variable(entry, base)),
                gimli::DW_TAG_namespace | gimli::DW_TAG_module => self.visit(child, None)?,
                gimli::DW_TAG_subprogram if self.is_running(entry)? => {
                    let base = self.address(entry, gimli::DW_AT_frame_base, None);
                    self.visit(child, base)?;
                }
                gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine if self.is_running(entry)? => {
                    self.visit(child, base)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn is_running(&self, entry: &Entry) -> gimli::Result<bool> {
        let mut ranges = self.unit.die_ranges(entry)?;
        Ok(std::iter::from_fn(|| ranges.next().ok()?).any(|range| (range.begin..range.end).contains(&self.code)))
    }

    fn variable(&self, entry: &Entry, base: Option<usize>) -> Option<(Span, String)> {
        let origin = follow(self.unit, entry, gimli::DW_AT_abstract_origin);
        let len = size(self.unit, &follow(self.unit, origin.as_ref().unwrap_or(entry), gimli::DW_AT_type)?)?;
        let name = name(self.unit, origin.as_ref().unwrap_or(entry)).unwrap_or_default();
        Some((Span::new(self.address(entry, gimli::DW_AT_location, base)?, len), name))
    }

    /// Evaluates an expression of one operation, to which a constant may be added.
    fn address(&self, entry: &Entry, attribute: gimli::DwAt, base: Option<usize>) -> Option<usize> {
        let mut operations = entry.attr_value(attribute)?.exprloc_value()?.operations(self.unit.encoding());
        let value = |register: Register| match register {
            X86_64::RSP => Some(self.frame.stack.begin),
            X86_64::RBP => Some(self.frame.rbp),
            X86_64::RBX => Some(self.frame.rbx),
            _ => None,
        };
        let address = match operations.next().ok()?? {
            Operation::Register { register } if attribute == gimli::DW_AT_frame_base => value(register)?,
            Operation::CallFrameCFA => self.frame.stack.end,
            Operation::FrameOffset { offset } => base?.wrapping_add_signed(offset as isize),
            Operation::RegisterOffset { register, offset, .. } => value(register)?.wrapping_add_signed(offset as isize),
            _ => return None,
        };
        match [(); 3].map(|()| operations.next().ok()) {
            [Some(None), ..] => Some(address),
            [Some(Some(Operation::SignedConstant { value })), Some(Some(Operation::Plus)), Some(None)] => {
                Some(address.wrapping_add_signed(value as isize))
            }
            _ => None,
        }
    }
}
