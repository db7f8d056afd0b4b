module Loaded
  class Body
    go($depth)
  end
end
