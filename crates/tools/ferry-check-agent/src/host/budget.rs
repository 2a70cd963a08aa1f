//! Rations single steps, each of which costs microseconds.
//!
//! An account may spend half of what it has left in each round, a round being a kernel or the time between two. So
//! light use is followed for thousands of rounds, heavy use is given up soon, and the total is bounded. Nothing here
//! depends on time.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

/// Allowances halve each time that all accounts together have spent this much.
const HALVING: usize = 100_000;
const PAY_DAY: u64 = 64;
const MOST_HALVINGS: usize = 5;

#[derive(Default)]
struct Account {
    spent: usize,
    round: u64,
    allowance: usize,
}

pub struct Budget<K> {
    accounts: BTreeMap<K, Account>,
    grant: usize,
    /// What each round gets for nothing.
    income: usize,
    spent: usize,
    round: u64,
}

impl<K: Ord> Budget<K> {
    pub fn new(grant: usize, income: usize) -> Self {
        Self { accounts: BTreeMap::new(), grant, income, spent: 0, round: 1 }
    }

    pub fn next_round(&mut self) {
        self.round += 1;
    }

    fn account(&mut self, key: K) -> &mut Account {
        let account = self.accounts.entry(key).or_default();
        if account.round != self.round {
            let share = self.grant.saturating_sub(account.spent) / 2;
            account.round = self.round;
            // One that has spent far more than its grant is still looked at now and then.
            let is_paid = account.spent < 2 * self.grant || self.round.is_multiple_of(PAY_DAY);
            account.allowance =
                usize::from(is_paid) * self.income + (share >> (self.spent / HALVING).min(MOST_HALVINGS));
        }
        account
    }

    /// Takes one step, if there is one left.
    pub fn spend(&mut self, key: K) -> bool {
        let account = self.account(key);
        let Some(left) = account.allowance.checked_sub(1) else { return false };
        (account.allowance, account.spent) = (left, account.spent + 1);
        self.spent += 1;
        true
    }
}

#[test]
fn a_greedy_account_runs_dry_and_starves_no_other() {
    let mut budget = Budget::new(64, 0);
    let mut round = |key| {
        budget.next_round();
        std::iter::from_fn(|| budget.spend(key).then_some(())).count()
    };
    assert_eq!(['a'; 8].map(&mut round), [32, 16, 8, 4, 2, 1, 0, 0]);
    assert_eq!(round('b'), 32);
}
