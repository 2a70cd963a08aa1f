//! Finds the local variable at an address of the stack.

use ferry_check_wire::{Frame, Span};
use gimli::{AttributeValue, DebuggingInformationEntry, EntriesTreeNode, Operation, Register, UnitRef, X86_64};

use crate::debug_info::{DebugInfo, Reader};

/// Real types are not nested this deep.
const DEEPEST: usize = 32;

struct Search<'a> {
    unit: UnitRef<'a, Reader>,
    frame: &'a Frame,
    /// Where the frame's code is in the file.
    code: u64,
    found: Vec<Span>,
}

/// Only a variable of fixed size at a fixed place is found. Of several that share the place, the longest counts.
pub fn variable_at(info: &DebugInfo, frame: &Frame, code: usize, address: usize) -> Option<Span> {
    let unit = info.context.find_dwarf_and_unit(code as u64).skip_all_loads()?;
    let mut search = Search { unit, frame, code: code as u64, found: Vec::new() };
    search.visit(unit.entries_tree(None).ok()?.root().ok()?, None).ok()?;
    search.found.into_iter().filter(|variable| variable.holds(address)).max_by_key(|variable| variable.end)
}

type Entry = DebuggingInformationEntry<Reader>;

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

    fn variable(&self, entry: &Entry, base: Option<usize>) -> Option<Span> {
        let origin = self.follow(entry, gimli::DW_AT_abstract_origin);
        let len = self.size(&self.follow(origin.as_ref().unwrap_or(entry), gimli::DW_AT_type)?, DEEPEST)?;
        Some(Span::new(self.address(entry, gimli::DW_AT_location, base)?, len))
    }

    /// Evaluates an expression of one operation.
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
        operations.next().ok()?.is_none().then_some(address)
    }

    fn follow(&self, entry: &Entry, attribute: gimli::DwAt) -> Option<Entry> {
        let AttributeValue::UnitRef(offset) = entry.attr_value(attribute)? else { return None };
        self.unit.entry(offset).ok()
    }

    fn size(&self, kind: &Entry, depth: usize) -> Option<usize> {
        let inner = || self.size(&self.follow(kind, gimli::DW_AT_type)?, depth.checked_sub(1)?);
        match kind.tag() {
            _ if kind.attr_value(gimli::DW_AT_data_location).is_some() => None,
            gimli::DW_TAG_array_type => {
                let mut tree = self.unit.entries_tree(Some(kind.offset())).ok()?;
                let (mut dimensions, mut len) = (tree.root().ok()?.children(), inner()?);
                while let Some(dimension) = dimensions.next().ok()? {
                    len = len.checked_mul(number(dimension.entry(), gimli::DW_AT_count)?)?;
                }
                Some(len)
            }
            gimli::DW_TAG_pointer_type => Some(size_of::<usize>()),
            gimli::DW_TAG_typedef | gimli::DW_TAG_const_type | gimli::DW_TAG_volatile_type => inner(),
            _ => number(kind, gimli::DW_AT_byte_size),
        }
    }
}

fn number(entry: &Entry, attribute: gimli::DwAt) -> Option<usize> {
    entry.attr_value(attribute)?.udata_value().map(|value| value as usize)
}
