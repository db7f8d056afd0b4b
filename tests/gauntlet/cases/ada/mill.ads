package Mill is
   type Word is mod 2**32;
   procedure Turn (X : in out Word);
end Mill;
