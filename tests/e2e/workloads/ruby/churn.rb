# Usage: churn.rb SECONDS [ractors]
# Calls, returns, yields, raises and switches fibers all the time, in two threads that share no
# method. test_ruby.py lists the calls that it makes.
module Left
  def self.run = 100.times { |number| first(number) }
  def self.first(number) = number.odd? ? odd(number) : even(number)
  def self.odd(number) = [number, 1].each_index { leaf(_1) }
  def self.even(number) = [number, 2].sort_by { other_leaf(_1) }
  def self.leaf(number) = number + 1
  def self.other_leaf(number) = -number
end

module Right
  def self.run
    fiber = Fiber.new { produce }
    consume(fiber) while fiber.alive?
  end

  def self.produce = 20.downto(1) { Fiber.yield(_1) }

  def self.consume(fiber)
    fail_if_round(fiber.resume)
  rescue ArgumentError
    recover
  end

  def self.fail_if_round(number) = number == 10 && raise(ArgumentError)
  def self.recover = nil
end

def repeat(side, deadline)
  side.run while Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) < deadline
end

deadline = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) + Float(ARGV[0])
if ARGV[1] == "ractors"
  Warning[:experimental] = false
  ractors = [Left, Right].map { Ractor.new(_1, deadline) { |side, time| repeat(side, time) } }
  ractors.each { _1.respond_to?(:join) ? _1.join : _1.take }
else
  [Left, Right].map { |side| Thread.new { repeat(side, deadline) } }.each(&:join)
end
