//! What was decided for a directive that keeps coming back, so that it need not be decided again.
//!
//! A plan follows from the list items and from which ranges are mapped. A recipe is such a plan, with the items'
//! signature and the table's version: while both are the same, so is the plan. [`write`] has it made by the functions
//! that decide every construct, so it holds no rule of its own, and [`follow`] runs it.

mod follow;
mod write;

use ferry_abi::{Clauses, Signature};
use ferry_device::Op;
use ferry_device::pool::{Block, PoolGuard};

use crate::plan::{TouchId, Touches};
use crate::table::{Claim, NewMapping};
use crate::{ConstructKind, Directive, Environment, Lane};

/// How many recipes a lane can have.
const SLOTS: usize = 512;

#[derive(Default)]
struct Recipe {
    signature: Signature,
    /// `None` while there is nothing to follow.
    kind: Option<ConstructKind>,
    version: u64,
    /// The counts that the construct takes on mappings that exist.
    claims: Vec<Claim>,
    /// The mappings that it makes, in the order of the created touches.
    made: Vec<Made>,
    /// The copies before the kernel and after it. All of an update's are in the first.
    before: Vec<Op>,
    after: Vec<Op>,
    arguments: Vec<u64>,
    literals: Vec<Literal>,
    /// What the end of the construct needs if it must be decided after all.
    touches: Touches,
    places: Vec<TouchId>,
    private_block: Option<Block>,
    /// The recipe keeps the blocks of its new mappings and private items from one time to the next.
    bytes: usize,
}

/// A mapping that a recipe makes, and the clause that names it.
struct Made {
    mapping: NewMapping,
    clause: u32,
}

/// An argument that is passed by value, and so is read anew from its clause each time.
struct Literal {
    argument: u32,
    clause: u32,
}

#[derive(Default)]
struct Slot {
    /// The directive and the table that were last seen here, and how often in a row.
    seen: u64,
    sightings: u32,
    /// Whether the recipe has been found since a directive last came here without one.
    found: bool,
    recipe: Option<Box<Recipe>>,
}

/// One lane's recipes, by the digest of their clauses.
#[derive(Default)]
pub struct Recipes {
    /// Empty until the lane has run a construct that could have a recipe.
    slots: Vec<Slot>,
    /// The device memory that all of them keep.
    bytes: usize,
}

fn slot_of(digest: u64) -> usize {
    (digest >> (u64::BITS - SLOTS.ilog2())) as usize
}

impl Environment {
    /// The key of a directive's recipe. There are recipes only where constructs are so cheap that deciding them
    /// matters, and while nobody wants to hear the decisions.
    ///
    /// # Safety
    /// The directive's arrays must be valid.
    #[inline(always)]
    pub(crate) unsafe fn recipe_digest(&self, lane: &Lane, directive: &Directive) -> Option<u64> {
        let has_recipes = lane.plan.rules.max_locked_cost != 0 && !self.audience.is_listening();
        // SAFETY: the caller's promise.
        has_recipes.then(|| unsafe { directive.clauses.digest() })
    }
}

impl Recipes {
    /// # Safety
    /// `clauses` must be what a compiler passed for a construct of this `kind`.
    #[inline(always)]
    unsafe fn find(&mut self, digest: u64, kind: ConstructKind, clauses: &Clauses) -> Option<&mut Recipe> {
        let slot = self.slots.get_mut(slot_of(digest))?;
        let recipe = slot.recipe.as_deref_mut()?;
        // SAFETY: the caller's promise.
        if recipe.kind != Some(kind) || !unsafe { recipe.signature.matches(clauses) } {
            return None;
        }
        // A store whose address comes this late holds up the loads behind it on some processors.
        if !slot.found {
            slot.found = true;
        }
        Some(recipe)
    }

    /// Drops a recipe, and leaves its blocks to the mappings that are using them.
    fn hand_over(&mut self, digest: u64) {
        let slot = &mut self.slots[slot_of(digest)];
        if let Some(recipe) = &mut slot.recipe {
            self.bytes -= std::mem::take(&mut recipe.bytes);
            (recipe.kind, slot.sightings) = (None, 0);
        }
    }

    pub fn holds_memory(&self) -> bool {
        self.bytes != 0
    }

    pub fn release_memory(&mut self, pool: &mut PoolGuard<'_>) {
        for slot in &mut self.slots {
            if let Some(recipe) = slot.recipe.as_deref_mut().filter(|recipe| recipe.bytes != 0) {
                recipe.discard(pool);
                slot.sightings = 0;
            }
        }
        self.bytes = 0;
    }
}

impl Recipe {
    fn discard(&mut self, pool: &mut PoolGuard<'_>) {
        if std::mem::take(&mut self.bytes) != 0 {
            let blocks = self.made.iter().map(|made| made.mapping.block).chain(self.private_block);
            blocks.for_each(|block| pool.release(block));
        }
        self.kind = None;
    }
}
