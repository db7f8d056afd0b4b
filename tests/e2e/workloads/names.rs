// The tests find their lines by the comments in capitals.
mod shop {
    #[inline(never)]
    pub fn add_up(rounds: u32) -> u32 {
        let mut x = rounds;
        for _ in 0..rounds {
            x = x.wrapping_mul(1664525).wrapping_add(x >> 7).wrapping_add(1);
        }
        x
    }

    #[inline(never)]
    pub fn close_day(rounds: u32) -> u32 {
        add_up(rounds) % 1000 // CALLS ADD_UP
    }
}

fn main() {
    println!("{}", shop::close_day(std::env::args().count() as u32 * 200_000_000));
}
