# Usage: document.rb OUTPUT [stackprof]
# Runs RDoc on a part of the standard library. It prints, as JSON, the share of the CPU time that
# some methods took, by the CPU clock or by StackProf.
require "json"
require "rdoc/rdoc"

SECONDS = Hash.new(0)

def timed(name)
  start = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
  yield
ensure
  SECONDS[name] += Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) - start
end

RDoc::RDoc.prepend(Module.new do
  def parse_files(files) = timed("RDoc::RDoc#parse_files") { super }
  def generate = timed("RDoc::RDoc#generate") { super }
end)

def document
  sources = %w[optparse.rb fileutils.rb net/http.rb uri].map { "#{RbConfig::CONFIG["rubylibdir"]}/#{_1}" }
  RDoc::RDoc.new.document(["--quiet", "--op", ARGV[0], *sources])
end

if ARGV[1] == "stackprof"
  require "stackprof"
  profile = StackProf.run(mode: :cpu, ignore_gc: true) { document }
  frames = profile[:frames].values
  total = frames.sum { _1[:samples] }
  puts JSON.generate(samples: total,
                     shares: frames.to_h { [_1[:name], _1[:total_samples].fdiv(total)] }
                                   .slice(*frames.map { _1[:name] }.tally.select { _2 == 1 }.keys))
else
  timed(:all) { document }
  total = SECONDS.delete(:all)
  puts JSON.generate(shares: SECONDS.transform_values { _1 / total })
end
