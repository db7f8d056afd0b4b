# SECRET: tests/e2e/test_privacy.py replaces that word, and gives it as an argument too.
CONSTANT = "SECRET"

def work(value)
  finish = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + 0.05
  while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < finish
    ([value] * 20).sort_by { |item, default = "SECRET"| item + "SECRET" }
  end
  sleep 0.02
end

class Vault
  def keep_secret(argument, default = "SECRET", symbol: :"SECRET")
    local = { argument => ENV["PASSWORD"] }
    @member = default.unpack1("q") # SECRET
    eval("def evaluated(value)\n work(value + 'SECRET')\nend\nevaluated('SECRET')")
    instance_eval("work('SECRET')")
    begin
      raise argument
    rescue RuntimeError
      Fiber.new { |value| work(value) }.resume(argument)
    end
    local
  end
end

puts Vault.new.keep_secret(ARGV[0])
