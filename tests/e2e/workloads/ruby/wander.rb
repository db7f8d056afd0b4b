# Usage: wander.rb STOPS burn|sleep
# Wanders through many shapes of call. At each stop it prints its own backtrace as JSON, and then
# burns or sleeps under a thread name that identifies the stop.
require "json"

RANDOM = Random.new(1)
SECRET = "hunter2-correct-horse"

def name_thread(text) = File.write("/proc/thread-self/comm", text)

def linger
  name_thread("stop#{$stop}")
  if ARGV[1] == "sleep"
    sleep(0.003)
  else
    deadline = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + 0.003
    nil while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < deadline
  end
  name_thread("between")
end

def report(locations) = puts(JSON.generate(locations.map { [_1.label, _1.path, _1.lineno] }))

def stop = (report(caller_locations(0)); linger)

def go(depth) = depth.zero? ? stop : MILL.__send__(SHAPES.sample(random: RANDOM), depth - 1)

module Grain
  def mixed_in(depth) = go(depth)
  def self.module_method(depth) = go(depth)
end

module Audit
  def prepended(depth) = super
end

class Building
  def inherited_method(depth) = go(depth)
  def overridden(depth) = go(depth)
end

Sack = Struct.new(:depth) do
  def open = go(depth)
end

class Mill < Building
  include Grain
  prepend Audit
  @secret = SECRET

  class Wheel
    def initialize(depth) = go(depth)
  end

  def self.create(depth) = go(depth)

  def turn(depth)
    go(depth)
  end

  def prepended(depth) = go(depth)
  def overridden(depth) = super
  def größe_水車(depth) = go(depth)
  def a_name_that_is_far_too_long_to_lie_inside_the_smallest_slot_of_the_heap(depth) = go(depth)
  def class_method(depth) = Mill.create(depth)
  def module_method(depth) = Grain.module_method(depth)
  def construct(depth) = Wheel.new(depth)
  def struct(depth) = Sack.new(depth).open
  def block(depth) = [1].each { go(depth) }
  def operator(depth) = self + depth
  def +(depth) = go(depth)
  def c_calls_c(depth) = (1..1).each_slice(1).map { go(depth) }
  def built_in(depth) = 1.times { tap { go(depth) } }
  def lambda_call(depth) = -> { go(depth) }.call
  def method_object(depth) = method(:turn).call(depth)
  def missing(depth) = no_such_method(depth)
  def method_missing(_name, depth) = go(depth)
  def evaluated(depth) = eval("\n[1].each { go(depth) }", binding, "évalué.rb", 7)
  def other_self(depth) = Object.new.instance_eval { go(depth) }
  def caught(depth) = catch(:done) { go(depth); throw :done }
  def locked(depth) = Mutex.new.synchronize { go(depth) }
  def thread(depth) = Thread.new { go(depth) }.join
  def fiber(depth) = Fiber.new { Fiber.yield; go(depth) }.tap(&:resume).resume
  def enumerator(depth) = Enumerator.new { |out| out << 1; out << go(depth) }.tap(&:next).next
  def recurse(depth, left = 40) = left.zero? ? go(depth) : recurse(depth, left - 1)
  def required(depth) = ($depth = depth; load("#{__dir__}/loaded.rb"))
  define_method(:defined) { |depth| go(depth) }
  alias aliased turn

  def nested_blocks(depth)
    [1].map do
      { a: 1 }.each_pair do
        go(depth)
      end
    end
  end

  def matched(depth)
    "ab" =~ /a/
    "ab".sub(/b/) { go(depth); "" }
  end

  def rescued(depth)
    raise SECRET
  rescue RuntimeError
    go(depth)
  end

  def ensured(depth)
    [1].each do
      Integer(SECRET)
    ensure
      go(depth)
    end
  rescue ArgumentError
    nil
  end

  def anonymous(depth)
    nameless = Class.new do
      @secret = SECRET
      def run(depth) = go(depth)
    end
    nameless.set_temporary_name(SECRET) if nameless.respond_to?(:set_temporary_name)
    nameless.new.run(depth)
  end

  def singleton(depth)
    text = SECRET.dup
    def text.run(depth) = go(depth)
    text.run(depth)
  end

  # The code is freed afterwards, and later code takes its place.
  def short_lived(depth)
    name = "made#{$stop}_#{depth}"
    Mill.class_eval("def #{name}(depth) = go(depth)", "#{name}.rb", $stop + 1)
    __send__(name, depth)
    Mill.remove_method(name)
  end

  # Its line table has several blocks.
  class_eval(<<~RUBY, "long.rb")
    def long(depth, chosen = RANDOM.rand(300))
      #{Array.new(300) { "go(depth) if chosen == #{_1}" }.join("\n")}
    end
  RUBY
end

MILL = Mill.new
SHAPES = Mill.instance_methods(false).sort - %i[method_missing +] + %i[mixed_in inherited_method]

Integer(ARGV[0]).times do |number|
  $stop = number
  GC.compact if number % 40 == 39
  MILL.__send__(SHAPES[number % SHAPES.size], RANDOM.rand(5))
end
