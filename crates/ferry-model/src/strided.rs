//! Strided sections of `target update`.

use crate::{HostAddr, HostRange};

/// The most dimensions that a strided section or a rectangular copy may have.
pub const MAX_DIMENSIONS: usize = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dimension {
    pub count: usize,
    pub stride: usize,
}

/// Runs of contiguous bytes at regular distances.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Strided {
    pub first: HostAddr,
    /// The bytes in each run; zero if the section is empty.
    pub run: usize,
    rank: usize,
    dimensions: [Dimension; MAX_DIMENSIONS],
}

impl Strided {
    /// Takes dimensions innermost first and joins those that are contiguous. `None` if there are too many, or if
    /// the section would reach past the end of the address space.
    pub fn new(first: HostAddr, element: usize, dimensions: impl IntoIterator<Item = Dimension>) -> Option<Self> {
        let mut shape = Self { first, run: element, rank: 0, dimensions: [Dimension::default(); MAX_DIMENSIONS] };
        let mut end = first.0.checked_add(element)?;
        for dimension in dimensions {
            if dimension.count == 0 {
                return Some(Self { run: 0, rank: 0, ..shape });
            }
            end = end.checked_add((dimension.count - 1).checked_mul(dimension.stride)?)?;
            if shape.rank == 0 && dimension.stride == shape.run {
                shape.run *= dimension.count;
            } else if dimension.count > 1 {
                *shape.dimensions.get_mut(shape.rank)? = dimension;
                shape.rank += 1;
            }
        }
        Some(shape)
    }

    /// Innermost first.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions[..self.rank]
    }

    /// From the first byte of the section to its last.
    pub fn extent(&self) -> HostRange {
        let span: usize = self.dimensions().iter().map(|dimension| (dimension.count - 1) * dimension.stride).sum();
        HostRange::new(self.first, span + self.run)
    }

    /// The start of every block that is made of the `inner` innermost dimensions.
    pub fn starts(&self, inner: usize) -> impl Iterator<Item = HostAddr> {
        let outer = self.dimensions().get(inner..).unwrap_or_default();
        let blocks = outer.iter().fold(1_usize, |blocks, dimension| blocks.saturating_mul(dimension.count));
        (0..if self.run == 0 { 0 } else { blocks }).map(move |mut number| {
            outer.iter().fold(self.first, |start, dimension| {
                let index = number % dimension.count;
                number /= dimension.count;
                start + index * dimension.stride
            })
        })
    }

    pub fn runs(&self) -> impl Iterator<Item = HostRange> {
        self.starts(0).map(|start| HostRange::new(start, self.run))
    }
}
