//! What it costs to put one more chunk on a route.

use crate::bound::Cut;
use crate::routes::Routes;

/// The cost of a chunk on the narrowest limit. Wider ones cost less in proportion.
pub const UNIT: u64 = 1024;
/// What a chunk pays for each chunk too many on a limit.
const EXCESS: u64 = UNIT;
/// What it pays on a limit that is all but full, so that loads stay even.
const CROWDING: u64 = UNIT / 4;
/// What it pays for a route that no other uses, which will need a block at each end.
const OPENING: u64 = UNIT / 16;
/// A sweep raises a price by this for each chunk too many, up to four of them.
const RISE: u64 = UNIT / 4;
/// It lowers the price of a limit with room by this.
const FALL: u64 = UNIT / 16;

pub struct Market<'a> {
    pub routes: &'a Routes,
    pub loads: Vec<u64>,
    pub work: u64,
    slots: Vec<u64>,
    /// The limits that some route passes.
    used: Vec<usize>,
    /// What each limit has come to cost by being overfull.
    prices: Vec<u64>,
    /// What each costs for being narrow.
    bases: Vec<u64>,
    /// What each limit costs at its present load.
    costs: Vec<u64>,
    route_loads: Vec<u32>,
}

impl<'a> Market<'a> {
    /// The limits of `cut` start out dear, since they will be full.
    pub fn new(routes: &'a Routes, slots: Vec<u64>, cut: &Cut) -> Self {
        let mut is_used = vec![false; slots.len()];
        (0..routes.ends.len()).flat_map(|r| routes.limits(r)).for_each(|&l| is_used[l] = true);
        let used: Vec<_> = (0..slots.len()).filter(|&limit| is_used[limit]).collect();
        let fewest = used.iter().map(|&limit| slots[limit]).filter(|&slots| slots > 0).min();
        let bases = slots.iter().map(|&slots| UNIT * fewest.unwrap_or(1) / slots.max(1));
        let mut prices = vec![0; slots.len()];
        let top = cut.prices.iter().map(|&(_, price)| price).fold(1, u64::max);
        cut.prices.iter().for_each(|&(limit, price)| prices[limit] += UNIT * price / top);
        let mut market = Self {
            routes,
            loads: vec![0; slots.len()],
            work: (routes.ends.len() + slots.len()) as u64,
            bases: bases.collect(),
            costs: vec![0; slots.len()],
            route_loads: vec![0; routes.ends.len()],
            slots,
            used,
            prices,
        };
        (0..market.used.len()).for_each(|at| market.reprice(market.used[at]));
        market
    }

    pub fn cost(&self, route: usize) -> u64 {
        let opening = if self.route_loads[route] == 0 { OPENING } else { 0 };
        self.routes.limits(route).iter().map(|&limit| self.costs[limit]).sum::<u64>() + opening
    }

    pub fn take(&mut self, route: usize) {
        self.route_loads[route] += 1;
        self.work += 8;
        for &limit in self.routes.limits(route) {
            self.loads[limit] += 1;
            self.reprice(limit);
        }
    }

    /// Gives routes back, and says what it would cost to take them again.
    pub fn release(&mut self, routes: &[usize]) -> u64 {
        let mut cost = 0;
        for &route in routes {
            self.route_loads[route] -= 1;
            self.work += 8;
            for &limit in self.routes.limits(route) {
                self.loads[limit] -= 1;
                self.reprice(limit);
            }
            cost += self.cost(route);
        }
        cost
    }

    pub fn excess(&self) -> u64 {
        self.used.iter().map(|&limit| self.loads[limit].saturating_sub(self.slots[limit])).sum()
    }

    pub fn crosses_excess(&self, routes: &[usize]) -> bool {
        let mut limits = routes.iter().flat_map(|&route| self.routes.limits(route));
        limits.any(|&limit| self.loads[limit] > self.slots[limit])
    }

    pub fn adjust_prices(&mut self) {
        self.work += 4 * self.used.len() as u64;
        for at in 0..self.used.len() {
            let limit = self.used[at];
            let (load, slots) = (self.loads[limit], self.slots[limit]);
            if load > slots {
                self.prices[limit] += RISE * (load - slots).min(4);
            } else if load < slots {
                self.prices[limit] = self.prices[limit].saturating_sub(FALL);
            }
            self.reprice(limit);
        }
    }

    fn reprice(&mut self, limit: usize) {
        let (load, slots) = (self.loads[limit], self.slots[limit]);
        let crowding = match (load + 1).saturating_sub(slots) {
            _ if slots == 0 => 1 << 32,
            0 => CROWDING * load / slots,
            excess => CROWDING + EXCESS * excess,
        };
        self.costs[limit] = self.bases[limit] + self.prices[limit] + crowding;
    }
}
