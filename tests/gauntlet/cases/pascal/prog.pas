program Mill;
{$mode objfpc}

type
  TStone = class
    function Grind(N: LongWord): LongWord;
  end;

function TStone.Grind(N: LongWord): LongWord;
  function Spin(X: LongWord): LongWord;
  var
    I: LongWord;
  begin
    for I := 1 to N do
      X := X * X + I;
    Result := X;
  end;
begin
  Result := Spin(N) xor 1;
end;

procedure Turn;
begin
  TStone.Create.Grind(200000000);
end;

begin
  Turn;
end.
